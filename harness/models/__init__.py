"""A base: loading it, its tiny twin, and the heads on top of it."""
