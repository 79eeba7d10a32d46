"""A model in the hub's cache, as a download leaves it, with the hub itself out of reach."""

import shutil
from pathlib import Path

from huggingface_hub import constants

COMMIT = "a" * 40


def put_on_hub(folder, name, monkeypatch):
    cache = Path("hub").absolute()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = cache / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMIT)
    return shutil.copytree(folder, repository / "snapshots" / COMMIT)
