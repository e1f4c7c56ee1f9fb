"""Finetuning and evaluating language models."""
