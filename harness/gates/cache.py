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
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from attrs import evolve, frozen

from harness.errors import HarnessError, UsageError
from harness.identity.cache import cache_folder
from harness.identity.canonical import digest_value
from harness.identity.files import write_atomically
from harness.identity.strict_json import read_object
from harness.receipts.codec import decode, encode
from harness.recording.stage import Run

SWITCH = "HARNESS_GATE_CACHE"
_MOST_ENTRIES = 200
# A receipt leaves these out, as they may hold paths. Each can still change what code runs.
_LOADING = re.compile(r"PYTHONPATH|LD_\w+|(TRITON|TORCH|PYTORCH|CUDA|CUBLAS|CUDNN|NVIDIA)_\w+")
_HARMLESS = ("CUDA_VISIBLE_DEVICES", "TRITON_CACHE_DIR")
_MACHINE_ID = Path("/etc/machine-id")


@frozen
class Pass:
    results: dict[str, Any]
    table: bytes


def is_on() -> bool:
    if (setting := os.environ.get(SWITCH) or "on") not in ("on", "off"):
        raise UsageError(f"{SWITCH} is {setting!r}: it must be on or off")
    return setting == "on" and not os.environ.get("CI")


def recall(run: Run[Any], table: str) -> Pass | None:
    """Call it once determinism is set. `table` names the output that holds the figures."""
    if not is_on():
        return None
    input_id = digest_value(evolve(run.inputs, runtime=run.runtime()).as_json())
    machine = _identify_machine(run.config.runtime.device)
    try:
        entry = read_object(_path(machine, input_id))
        receipt, figures = decode(entry["receipt"].encode(), "the entry"), entry["table"].encode()
    except (HarnessError, KeyError, AttributeError, UnicodeError):
        return None  # the gates run, and their pass takes its place
    found = entry.get("machine"), receipt.input_id, receipt.verdict, receipt.outputs
    digests = {table: {"sha256": hashlib.sha256(figures).hexdigest()}}
    return Pass(receipt.results, figures) if found == (machine, input_id, "pass", digests) else None


def remember(run: Run[Any], table: str) -> None:
    """After the stage, for only its receipt shows that no input changed while the gates ran."""
    receipt = run.receipt
    if not (is_on() and receipt) or receipt.omitted.get("code") or "leftovers" in receipt.results:
        return
    machine = _identify_machine(run.config.runtime.device)
    # A cache that cannot be written costs time, and changes no answer.
    with contextlib.suppress(OSError):
        figures = Path(table).read_bytes().decode()
        entry = {"machine": machine, "receipt": encode(receipt).decode(), "table": figures}
        write_atomically(_path(machine, receipt.input_id), json.dumps(entry).encode())
        newest_first = sorted(_folder().glob("*.json"), key=lambda path: -path.stat().st_mtime)
        for path in newest_first[_MOST_ENTRIES:]:
            path.unlink()


def forget_all() -> None:
    """A fault that one gate has found, such as a race, may have slipped past the earlier ones."""
    shutil.rmtree(_folder(), ignore_errors=True)


def _identify_machine(device: str) -> str:
    """This very host and card, with what is installed beyond the packages in a receipt."""
    host = _MACHINE_ID.read_text() if os.access(_MACHINE_ID, os.R_OK) else None
    card = str(torch.cuda.get_device_properties().uuid) if device == "cuda" else None
    installed = sorted(f"{one.name} {one.version}" for one in metadata.distributions())
    names = filter(_LOADING.fullmatch, os.environ.keys() - _HARMLESS)
    variables = {name: os.fsencode(os.environ[name]).hex() for name in names}
    return digest_value([platform.node(), host, card, installed, variables])


def _path(machine: str, input_id: str) -> Path:
    return _folder() / f"{input_id}-{machine[:16]}.json"


def _folder() -> Path:
    return cache_folder() / "gates"
