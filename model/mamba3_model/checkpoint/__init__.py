"""Configs, weights, adapters and tokenizer files on disk and on the Hub."""
