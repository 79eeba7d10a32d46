"""Pages that need no network: the report of a score, and a diff."""
