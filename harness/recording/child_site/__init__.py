"""A folder for a child's PYTHONPATH, so it holds `sitecustomize` alone."""
