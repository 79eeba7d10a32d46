"""`harness verify`."""
