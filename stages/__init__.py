"""One script a stage, each started as `python -m stages.NAME`."""
