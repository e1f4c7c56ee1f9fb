"""From a PyTorch module to one traced graph."""
