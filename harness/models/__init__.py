"""The tiny Qwen3.5, loading a base, and the heads on top of it."""
