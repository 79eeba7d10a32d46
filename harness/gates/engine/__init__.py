"""What runs the gates: their cases, the worker processes, and the reports."""
