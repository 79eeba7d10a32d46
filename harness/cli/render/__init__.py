"""Findings and results as text and Markdown."""
