"""Examples, their tokens, and batches of them."""
