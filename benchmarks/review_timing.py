"""Timing whole commands against each other. Rounds are interleaved, so that noise hits all."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

HARNESS = [sys.executable, "-P", "-m", "harness"]


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def check_out(revision: str, folder: Path) -> Path:
    """A clone of this repository at that commit."""
    commit = subprocess.check_output(["git", "rev-parse", "--verify", revision], text=True).strip()
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ".", folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", commit], cwd=folder, check=True)
    return folder


def measure(
    commands: Mapping[str, Sequence[str]], folder: Path, rounds: int
) -> dict[str, list[Sample]]:
    """A first round, not counted, fills the page cache and compiles the bytecode."""
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores, {rounds} rounds")
    samples: dict[str, list[Sample]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(rounds + 1):
            for name, command in commands.items():
                samples[name].append(_run(command, folder, environment))
    return {name: taken[1:] for name, taken in samples.items()}


def print_ratios(samples: Mapping[str, list[Sample]], baseline: str) -> None:
    for name, taken in samples.items():
        ratios = [a.seconds / b.seconds for a, b in zip(taken, samples[baseline], strict=True)]
        seconds = statistics.median(sample.seconds for sample in taken)
        print(f"{name:<44}{seconds:7.3f} s   {spread(ratios)} × {baseline}")


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _run(command: Sequence[str], folder: Path, environment: dict[str, str]) -> Sample:
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    # A diff that finds something exits 1.
    if child.returncode not in ((0, 1) if "diff" in command else (0,)):
        sys.exit(f"{' '.join(command)} exited {child.returncode}")
    return Sample(
        seconds,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    )
