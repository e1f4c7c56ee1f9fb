"""Layers and checkpoints from other implementations of Mamba-3."""
