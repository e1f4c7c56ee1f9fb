"""The plugin graph, and building a TensorRT engine from it."""
