"""The share of the real train stage that goes to its hash chain, digests and receipt.

Usage: python -m benchmarks.receipt_cost [PROJECT [STEPS]], after `dvc repro` has run there.
It trains in a copy. Work on the chain's own thread counts in full, though it overlaps.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

MEASURE = "--measure"
spent: Counter[str] = Counter()


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent[part] += time.perf_counter() - start

    return run


def measure() -> None:
    from harness.identity import base
    from harness.models.loading import Base
    from harness.pipeline import resuming, train
    from harness.training.chain import Chain

    recording = train.stage

    @contextmanager
    def stage(*arguments: Any, **options: Any) -> Iterator[Any]:
        start = time.perf_counter()
        with recording(*arguments, **options) as run:
            spent["recording"] += time.perf_counter() - start
            yield run
            start = time.perf_counter()
        spent["recording"] += time.perf_counter() - start

    train.stage = stage
    base.identify_base = timed("reading the stored base again", base.identify_base)
    for part, owner, name in (
        ("chain", Chain, "add"),
        ("chain", Chain, "_link"),
        ("digest of the loaded base", Base, "identify"),
        ("checkpoints", resuming.Resumable, "__init__"),
        ("checkpoints", resuming.Resumable, "save"),
    ):
        setattr(owner, name, timed(part, getattr(owner, name)))
    start = time.perf_counter()
    train.main()
    total = time.perf_counter() - start
    shares = ", ".join(f"{part} {seconds / total:.2%}" for part, seconds in spent.items())
    print(f"{spent.total() / total:.2%} of {total:.0f} s: {shares}")


def main(project: str = ".", steps: str = "300") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        left_out = shutil.ignore_patterns(".*", "tests")
        copy = shutil.copytree(project, Path(scratch, "project"), ignore=left_out)
        params = YAML().load(copy / "params.yaml")
        params["train"]["steps"] = int(steps)
        YAML().dump(params, copy / "params.yaml")
        # As under DVC, a harness inside the project comes first.
        path = os.pathsep.join([str(copy), os.environ.get("PYTHONPATH", "")])
        options = {"cwd": copy, "env": os.environ | {"DVC_STAGE": "train", "PYTHONPATH": path}}
        subprocess.run([sys.executable, "-P", __file__, MEASURE], check=True, **options)


if __name__ == "__main__":
    measure() if sys.argv[1:] == [MEASURE] else main(*sys.argv[1:])
