"""Time to the first step from an empty Triton cache: `python -m benchmarks.gpu_start [PLAN]`."""

import sys
import tempfile
from pathlib import Path

from benchmarks import gpu_contenders as contenders
from benchmarks.delta_timing import print_header, print_row
from benchmarks.gpu_contenders import Ours, Peer


def main(plan: Path | None, caches: Path) -> None:
    """All start at once. Each but ours keeps one core busy, for minutes."""
    entrants = {
        "ours": Ours(plan),
        "ours, compiling one kernel at a time": Ours(plan, ahead=False),
        "ours, autotuned": Ours(autotuned=True),
        "the peer": Peer(),
    }
    folders = {name: str(caches / str(index)) for index, name in enumerate(entrants)}
    print_header("first step of the tiny model", "seconds", "÷ ours")
    with contenders.processes(entrants, lambda name: {"TRITON_CACHE_DIR": folders[name]}) as pools:
        tasks = {n: pool.submit(contenders.first_step, "tiny", "full") for n, pool in pools.items()}
        for name, task in tasks.items():
            print_row(name, f"{task.result():.1f}", f"{task.result() / tasks['ours'].result():.1f}")
            pools[name].submit(contenders.release).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else None, Path(scratch))
