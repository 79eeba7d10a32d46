"""Where receipts and their files are found again: git, and DVC's cache and remote."""
