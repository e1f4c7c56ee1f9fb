"""From the traced graph to a bundle's ONNX graphs and weights."""
