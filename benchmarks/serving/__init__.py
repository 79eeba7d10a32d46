"""What each export does to a score, and which wrong servers `check-server` tells apart."""
