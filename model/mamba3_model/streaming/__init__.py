"""Carrying the state of a user's module, and finding out whether that module can stream."""
