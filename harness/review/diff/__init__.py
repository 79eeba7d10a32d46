"""`harness diff`."""
