"""The commands that work outside the pipeline. No stage runs this code."""
