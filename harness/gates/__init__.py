"""The parity and repeat gates."""
