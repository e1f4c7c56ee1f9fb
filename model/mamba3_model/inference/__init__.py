"""A language model over a pool of state slots, for the runtime."""
