"""The default pipeline at HEAD and at another commit, in turns, with no gate remembered.

python -m benchmarks.cpu_pipeline REVISION [ROUNDS]
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.review_timing import check_out, spread
from benchmarks.timed_repro import timed_repro


def main(revision: str, count: int, scratch: Path) -> None:
    roots = {name: check_out(name, scratch / str(n)) for n, name in enumerate((revision, "HEAD"))}
    for root in roots.values():
        subprocess.run([sys.executable, "-m", "compileall", "-q", "harness"], cwd=root, check=True)
    off = {"HARNESS_GATE_CACHE": "off"}
    rounds = [[timed_repro(root, off, "--force") for root in roots.values()] for _ in range(count)]
    for name, runs in zip(roots, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.fmean(run.seconds for run in runs):.1f} s")
        for stage in runs[0].stages:
            seconds = statistics.fmean(run.stages[stage].seconds for run in runs)
            gib = max(run.stages[stage].host_gib for run in runs)
            print(f"  {stage:10}{seconds:7.1f} s{gib:6.1f} GiB")
    print(f"HEAD takes {spread([new.seconds / old.seconds for old, new in rounds])} of the time")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2, Path(folder))
