"""A base: loading it, its family, and the heads on top of it."""
