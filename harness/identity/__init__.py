"""Digests of values, files, weights, adapters and the runtime. Nothing here imports torch."""
