"""Checkpoints, in a folder named by the digest of what was trained: code, config, data and base."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import astuple, frozen
from blake3 import blake3
from safetensors import SafetensorError
from safetensors.torch import load, save

from harness.errors import UsageError, first_few
from harness.identity.canonical import digest_value, same_value
from harness.identity.files import write_atomically
from harness.identity.weights import tensor_bytes
from harness.project.params import flatten
from harness.recording.checkpoint_dir import FINISHED, FOLDER_VARIABLE, hold
from harness.training.chain import Step
from harness.training.loop import State
from harness.training.validation import Curve

logger = logging.getLogger(__name__)

VERSION = 1
_INPUTS, _PATTERN = "inputs.json", "step-*.safetensors"
_RECORD, _SEAL, _BEST = "record", "blake3", "best_weights"
_KEPT = 2


@frozen
class Checkpoint:
    state: State
    history: dict[str, Any]
    """Whatever JSON the caller wants back."""


class Checkpoints:
    def __init__(self, root: Path, inputs: Mapping[str, Any]) -> None:
        self._root, self._inputs, self._key = root, inputs, digest_value(inputs)
        self.folder = root / self._key

    def open(self) -> Checkpoint | None:
        """The newest whole checkpoint of these inputs. Says why, if it passes over any other."""
        # Now, so that a volume that takes no writes costs no training.
        with self.writing():
            self._held = hold(self.folder)
            write_atomically(self.folder / _INPUTS, json.dumps(self._inputs, indent=2).encode())
        if (self.folder / FINISHED).exists():
            logger.info("train: starting at step 1: the last run of these inputs finished")
            self._drop_all_but(0)
            (self.folder / FINISHED).unlink()
            return None
        found = sorted(self.folder.glob(_PATTERN), reverse=True)
        for path in found:
            try:
                checkpoint = self._read(path)
            except (SafetensorError, ValueError, KeyError) as error:
                logger.warning(f"train: not using the checkpoint {path}: {error}")
                path.replace(path.with_suffix(".unusable"))
                continue
            logger.info(f"train: resuming after step {len(checkpoint.state.steps)}, from {path}")
            return checkpoint
        if reason := "no checkpoint is whole" if found else self._nearest_other():
            logger.info(f"train: starting at step 1: {reason}")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        steps, curve = checkpoint.state.steps, checkpoint.state.curve
        record = {"version": VERSION, "key": self._key, "history": checkpoint.history}
        tensors = {name: tensor.cpu() for name, tensor in checkpoint.state.tensors.items()}
        if curve:
            record["validation"] = {"rows": curve.rows, "losses": list(curve.losses.items())}
            if curve.best_weights is not None:
                tensors[_BEST] = curve.best_weights
        text = json.dumps(record | {"steps": [astuple(step) for step in steps]})
        tensors[_RECORD] = _as_tensor(text.encode())
        content = save(tensors | {_SEAL: _as_tensor(_seal(tensors))})
        with self.writing():
            write_atomically(self.folder / f"step-{len(steps):09}.safetensors", content)
        self._drop_all_but(_KEPT)

    def finish(self, receipt_md5: str) -> None:
        with self._held, self.writing():
            write_atomically(self.folder / FINISHED, receipt_md5.encode())
            self._drop_all_but(1)

    def _drop_all_but(self, newest: int) -> None:
        older = sorted(self.folder.glob(_PATTERN), reverse=True)[newest:]
        for path in (*older, *self.folder.glob(".step-*.tmp")):
            path.unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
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
        steps, curve = [Step(*step) for step in record["steps"]], None
        if seen := record.get("validation"):
            curve = Curve(seen["rows"], dict(seen["losses"]), tensors.pop(_BEST, None))
        return Checkpoint(State(steps, tensors, curve), record["history"])

    def _nearest_other(self) -> str:
        mine, nearest = flatten(self._inputs), []
        folders = {path.parent for path in self._root.glob(f"*/{_PATTERN}")}
        for folder in folders - {path.parent for path in self._root.glob(f"*/{FINISHED}")}:
            with contextlib.suppress(OSError, ValueError):  # another run may be removing it
                theirs = flatten(json.loads((folder / _INPUTS).read_bytes()))
                names = sorted(mine.keys() | theirs.keys())
                changed = [n for n in names if not same_value(mine.get(n), theirs.get(n))]
                nearest.append((len(changed), changed, folder))
        if not nearest:
            return ""
        _, changed, folder = min(nearest)
        return f"the checkpoints in {folder} are for another {first_few(changed, 3)}"


def _seal(tensors: Mapping[str, torch.Tensor]) -> bytes:
    seal = blake3()
    for name, tensor in sorted(tensors.items()):
        seal.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        seal.update(tensor_bytes(tensor))
    return seal.digest()


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
