"""Verify, diff, audit, keep, get and replay. Nothing here imports torch."""
