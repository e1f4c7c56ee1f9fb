"""Compiling, caching and launching kernels, and the CUDA driver's contexts, streams and memory."""
