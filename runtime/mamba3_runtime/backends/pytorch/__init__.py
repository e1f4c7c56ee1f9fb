"""The `torch` back end: the only part of the runtime that imports torch or the model."""
