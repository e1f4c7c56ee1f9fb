"""The scan as a PyTorch function: its reference and its kernels."""
