"""A DVC project on disk: its dvc.yaml, params, dvc.lock and paths."""
