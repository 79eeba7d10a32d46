"""The gate cache: passes that are remembered for the user, across projects and experiments.

An entry is a stage's receipt with its table of figures. The receipt's id covers both, so damage
shows, and a hit gives the bytes that the run gave.
"""

import contextlib
import hashlib
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from attrs import evolve, frozen

from harness.errors import HarnessError, UsageError
from harness.identity.cache import cache_folder, stamp_files
from harness.identity.canonical import digest_value
from harness.identity.files import write_atomically
from harness.identity.strict_json import read_object
from harness.project.dvc_yaml import Project
from harness.receipts.codec import decode, encode
from harness.recording.imports import belongs_to
from harness.recording.stage import Run

SWITCH = "HARNESS_GATE_CACHE"
_MOST_ENTRIES = 200
# A receipt leaves these out, as they may hold paths. Each can still change what code runs.
_LOADING = re.compile(
    r"CC|(LD_|TRITON|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|NVIDIA|MKL|DNNL|ONEDNN)\w+|\w*(PTXAS|LLVM)\w*"
)
_CODE = re.compile(r"\.(py|pth|so[.\d]*)$")
_HARMLESS = ("CUDA_VISIBLE_DEVICES", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_SEARCHED = tuple(sys.path)
"""Before transformers is imported, when torch may add a temporary folder."""
_MACHINE_ID = Path("/etc/machine-id")


@frozen
class Pass:
    results: dict[str, Any]
    table: bytes


@frozen
class GateCache:
    """For one run of a stage."""

    _run: Run[Any]
    _table: str
    """The output that holds the figures."""
    _machine: str

    @classmethod
    def open(cls, run: Run[Any], table: str) -> "GateCache | None":
        return cls(run, table, _identify_machine(run)) if is_on() else None

    def recall(self) -> Pass | None:
        """Call it once determinism is set."""
        input_id = digest_value(evolve(self._run.inputs, runtime=self._run.runtime()).as_json())
        try:
            entry = read_object(self._path(input_id))
            receipt, table = decode(entry["receipt"].encode(), "it"), entry["table"].encode()
        except (HarnessError, KeyError, AttributeError, UnicodeError):
            return None  # the gates run, and their pass takes its place
        outputs = {self._table: {"sha256": hashlib.sha256(table).hexdigest()}}
        found = entry.get("machine"), receipt.input_id, receipt.verdict, receipt.outputs
        is_sound = found == (self._machine, input_id, "pass", outputs)
        return Pass(receipt.results, table) if is_sound else None

    def remember(self) -> None:
        """After the stage, for only its receipt shows that no input changed while the gates ran."""
        receipt = self._run.receipt
        if not receipt or receipt.omitted.get("code") or "leftovers" in receipt.results:
            return
        if _identify_machine(self._run) != self._machine:
            return
        # A cache that cannot be written costs time, and changes no answer.
        with contextlib.suppress(OSError):
            table = Path(self._table).read_bytes().decode()
            entry = {"machine": self._machine, "receipt": encode(receipt).decode(), "table": table}
            write_atomically(self._path(receipt.input_id), json.dumps(entry).encode())
            newest_first = sorted(_folder().glob("*.json"), key=lambda path: -path.stat().st_mtime)
            for path in newest_first[_MOST_ENTRIES:]:
                path.unlink()

    def _path(self, input_id: str) -> Path:
        return _folder() / f"{input_id}-{self._machine[:16]}.json"


def is_on() -> bool:
    if (setting := os.environ.get(SWITCH) or "on") not in ("on", "off"):
        raise UsageError(f"{SWITCH} is {setting!r}: it must be on or off")
    return setting == "on" and not os.environ.get("CI")


def forget_all() -> None:
    """A fault that one gate has found, such as a race, may have slipped past the earlier ones."""
    shutil.rmtree(_folder(), ignore_errors=True)


def _identify_machine(run: Run[Any]) -> str:
    """This very host and card, and the code that could be imported and that no receipt covers."""
    host = _MACHINE_ID.read_text() if os.access(_MACHINE_ID, os.R_OK) else None
    on_gpu = run.config.runtime.device == "cuda"
    card = str(torch.cuda.get_device_properties().uuid) if on_gpu else None
    names = filter(_LOADING.fullmatch, os.environ.keys() - _HARMLESS)
    variables = {name: os.fsencode(os.environ[name]).hex() for name in names}
    project, digested = Project.find(), run.inputs.runtime["packages"].keys()
    folders = (
        path for entry in _SEARCHED if not belongs_to(project, path := Path(entry).resolve())
    )
    code, _ = stamp_files(file for folder in folders for file in _code_in(str(folder), digested))
    return digest_value([platform.node(), host, card, variables, code])


def _code_in(folder: str, skipped: Collection[str] = ()) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # nor could Python read it
        for entry in sorted(entries, key=lambda entry: entry.name):
            if _CODE.search(entry.name) and entry.is_file():
                yield entry.path
            elif entry.name.isidentifier() and entry.name not in (*skipped, "__pycache__"):
                yield from _code_in(entry.path) if entry.is_dir() else ()


def _folder() -> Path:
    return cache_folder() / "gates"
