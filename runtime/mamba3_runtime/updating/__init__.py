"""Changing what a runtime runs while its streams stay open: adapters, and new weights."""
