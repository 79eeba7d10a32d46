"""Checkpoints, in a folder named by the digest of what was trained: code, config, data and base."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import astuple, frozen
from blake3 import blake3
from safetensors import SafetensorError
from safetensors.torch import load, save

from harness.errors import UsageError
from harness.identity.canonical import digest_value, same_value
from harness.identity.files import write_atomically
from harness.identity.weights import tensor_bytes
from harness.receipts.params import flatten
from harness.training.chain import Step
from harness.training.loop import State

FOLDER_VARIABLE = "HARNESS_CHECKPOINTS"
VERSION = 1
_INPUTS = "inputs.json"
_RECORD, _SEAL = "record", "blake3"
_KEPT = 2


@frozen
class Checkpoint:
    state: State
    history: dict[str, Any]
    """Whatever JSON the caller wants back."""


class Checkpoints:
    def __init__(self, default_root: Path, inputs: Mapping[str, Any]) -> None:
        self._root = Path(os.environ.get(FOLDER_VARIABLE) or default_root).expanduser()
        self._inputs, self._key = inputs, digest_value(inputs)
        self._folder = self._root / self._key

    def open(self) -> Checkpoint | None:
        """The newest whole checkpoint of these inputs. Says why, if it passes over any other."""
        found = sorted(self._folder.glob("step-*.safetensors"), reverse=True)
        # Now, so that a volume that takes no writes costs no training.
        self._write(_INPUTS, json.dumps(self._inputs, indent=2).encode())
        for path in found:
            try:
                checkpoint = self._read(path)
            except (SafetensorError, ValueError, KeyError) as error:
                _say(f"not using the checkpoint {path}: {error}")
                path.replace(path.with_suffix(".unusable"))
                continue
            _say(f"resuming after step {len(checkpoint.state.steps)}, from {path}")
            return checkpoint
        if reason := "no checkpoint is whole" if found else self._nearest_other():
            _say(f"starting at step 1: {reason}")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        steps = checkpoint.state.steps
        record = {"version": VERSION, "key": self._key, "history": checkpoint.history}
        text = json.dumps(record | {"steps": [astuple(step) for step in steps]})
        tensors = {name: tensor.cpu() for name, tensor in checkpoint.state.tensors.items()}
        tensors[_RECORD] = _as_tensor(text.encode())
        name = f"step-{len(steps):09}.safetensors"
        self._write(name, save(tensors | {_SEAL: _as_tensor(_seal(tensors))}))
        stale = sorted(self._folder.glob("step-*.safetensors"))[:-_KEPT]
        drafts = (path for path in self._folder.glob(".step-*.tmp") if path.name < f".{name}")
        for path in (*stale, *drafts):
            path.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, content: bytes) -> None:
        try:
            write_atomically(self._folder / name, content)
        except OSError as error:
            raise UsageError(
                f"cannot write checkpoints in {self._root}: {error.strerror}; see {FOLDER_VARIABLE}"
            ) from error

    def _read(self, path: Path) -> Checkpoint:
        try:
            tensors = load(path.read_bytes())
        except OSError as error:  # it may be whole, so training must not start over
            raise UsageError(f"cannot read the checkpoint {path}: {error.strerror}") from error
        if bytes(tensor_bytes(tensors.pop(_SEAL))) != _seal(tensors):
            raise ValueError("its bytes do not match their digest")
        record = json.loads(bytes(tensor_bytes(tensors.pop(_RECORD))))
        if (record["version"], record["key"]) != (VERSION, self._key):
            raise ValueError("it was made from other inputs")
        return Checkpoint(
            State([Step(*step) for step in record["steps"]], tensors), record["history"]
        )

    def _nearest_other(self) -> str:
        mine, nearest = flatten(self._inputs), []
        for folder in {path.parent for path in self._root.glob("*/step-*.safetensors")}:
            with contextlib.suppress(OSError, ValueError):  # another run may be removing it
                theirs = flatten(json.loads((folder / _INPUTS).read_bytes()))
                names = sorted(mine.keys() | theirs.keys())
                changed = [n for n in names if not same_value(mine.get(n), theirs.get(n))]
                nearest.append((len(changed), changed, folder))
        if not nearest:
            return ""
        _, changed, folder = min(nearest)
        more = f" and {len(changed) - 3} more" if len(changed) > 3 else ""
        return f"the checkpoints in {folder} are for another {', '.join(changed[:3])}{more}"


def _seal(tensors: Mapping[str, torch.Tensor]) -> bytes:
    seal = blake3()
    for name, tensor in sorted(tensors.items()):
        seal.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        seal.update(tensor_bytes(tensor))
    return seal.digest()


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _say(message: str) -> None:
    print(f"train: {message}", file=sys.stderr)
