"""`harness audit`."""
