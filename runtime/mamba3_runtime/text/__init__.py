"""Tokenizers, sampling and text generation."""
