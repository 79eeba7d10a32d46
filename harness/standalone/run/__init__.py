"""`harness run`: a receipt for a program that knows nothing of us."""
