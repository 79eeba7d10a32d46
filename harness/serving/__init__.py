"""Ask a served model about test rows, and compare it with the scored one. No torch."""
