"""`harness keep`, `get` and `replay`."""
