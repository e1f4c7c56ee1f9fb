"""The PyTorch modules: the Mamba-3 layer, norms and the language model."""
