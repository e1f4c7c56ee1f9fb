"""The Mamba-3 scan's kernels, forward and backward, and the launch lists that choose among them."""
