"""What the `probe` stage checks and fingerprints before any other stage starts."""
