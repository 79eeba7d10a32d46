"""Other tools, made to leave receipts. Each needs its own extra."""
