"""Snapshots: the trained tensors and AdamW's state at some steps, kept for `replay --sample`.

DVC removes a stage's outputs before it runs again, so they wait beside the checkpoints.
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from harness.errors import UsageError
from harness.identity.files import digest_file, write_atomically

VERSION = 1
INDEX = "index.json"
_MOST_INTERVALS = 1000
"""Each is a file in the receipt."""


def snapshot_name(step: int) -> str:
    return f"step-{step:09}.safetensors"


def snapshot_steps(every: int, last: int, kept: int) -> list[int]:
    """`kept` is the step whose weights are the adapter."""
    return sorted({*range(0, last, every), kept, last})


def require_few_snapshots(every: int, steps: int) -> None:
    if every < (least := -(-steps // _MOST_INTERVALS)):
        raise UsageError(
            f"train.snapshot_every is {every}, which cuts {steps:,} steps into over "
            f"{_MOST_INTERVALS:,} intervals: set it to {least:,} or more"
        )


class Snapshots:
    def __init__(self, checkpoints: Path, earlier: Mapping[str, str]) -> None:
        self._folder = checkpoints / "snapshots"
        self.digests = dict(earlier)
        """By file name. A checkpoint holds them, for the run that resumes from it."""

    def take(self, step: int, state: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.cpu() for name, tensor in state.items()}
        content = save(tensors, metadata={"format": "pt"})
        write_atomically(self._folder / snapshot_name(step), content)
        self.digests[snapshot_name(step)] = hashlib.sha256(content).hexdigest()

    def require_whole(self) -> None:
        for name, sha256 in self.digests.items():
            path = self._folder / name
            if not path.is_file() or digest_file(path) != sha256:
                raise UsageError(
                    f"the snapshot {path} is missing or damaged, and only its steps can make it "
                    f"again: put it back, or remove {self._folder.parent} to start at step 1"
                )

    def publish(self, target: Path, steps: list[int], trained: Mapping[str, Tensor]) -> None:
        """The index is there even without a snapshot, as DVC and git keep no empty folder."""
        self.require_whole()
        target.mkdir(exist_ok=True)
        for name in map(snapshot_name, steps):
            shutil.copyfile(self._folder / name, target / name)
        tensors = [{"name": name, "shape": [*tensor.shape]} for name, tensor in trained.items()]
        index = {"version": VERSION, "steps": steps, "tensors": tensors if steps else []}
        (target / INDEX).write_text(json.dumps(index, indent=2) + "\n")
