"""Run `dvc repro`, and note when each stage began and the most memory that it took."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from attrs import define, field

_GIB = 1 << 30


@define
class Stage:
    start: float
    seconds: float = 0.0
    host_gib: float = 0.0
    """What its processes hold for themselves, summed. Mapped files are left out."""
    card_gib: float = 0.0


@define
class Repro:
    stages: dict[str, Stage] = field(factory=dict)
    seconds: float = 0.0


def environment(**variables: str) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"} | variables


def timed_repro(
    root: Path, variables: Mapping[str, str], *flags: str, card: Callable[[], int] = int
) -> Repro:
    """`card` gives the bytes in use on the GPU. DVC's own time counts with the stage before it."""
    command, start = [sys.executable, "-m", "dvc", "repro", *flags], time.perf_counter()
    repro, current = Repro(), Stage(0.0)
    process = psutil.Popen(
        command, cwd=root, env=environment(**variables), stdout=subprocess.PIPE, text=True
    )

    def sample() -> None:
        while process.returncode is None:
            with suppress(psutil.Error):
                held = [one.memory_info() for one in process.children(recursive=True)]
                gib = sum(one.rss - one.shared for one in held) / _GIB
                current.host_gib = max(current.host_gib, gib)
            current.card_gib = max(current.card_gib, card() / _GIB)
            time.sleep(0.25)

    threading.Thread(target=sample, daemon=True).start()
    for line in process.stdout:
        if began := re.match(r"Running stage '(\w+)'", line):
            current.seconds = (now := time.perf_counter() - start) - current.start
            current = repro.stages[began[1]] = Stage(now)
    if process.wait():
        sys.exit(f"dvc repro failed in {root}")
    repro.seconds = time.perf_counter() - start
    current.seconds = repro.seconds - current.start
    return repro
