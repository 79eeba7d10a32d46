"""Faults of the kinds that real libraries have shipped, planted from outside the product."""
