"""The trainer, the loop that drives it, and saving and resuming."""
