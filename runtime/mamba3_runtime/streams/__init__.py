"""The runtime and its streams: checking calls and batching them for a back end."""
