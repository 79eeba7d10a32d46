"""The receipt: its format, where it is stored, and whether it still holds."""
