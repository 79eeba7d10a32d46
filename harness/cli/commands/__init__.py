"""The commands: each takes its arguments, calls its logic, and words what that returns."""
