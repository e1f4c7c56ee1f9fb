"""Comparing graphs and back ends with the PyTorch reference."""
