"""verify, diff and audit beside `dvc status`. The target is a ratio of at most 1.

After `dvc repro`: python -m benchmarks.review_commands [REVISION to diff against]
"""

import sys
from pathlib import Path

from benchmarks.review_timing import HARNESS, measure, print_ratios


def main() -> None:
    ours = ["verify", "diff", *(f"diff {rev}" for rev in sys.argv[1:]), "audit"]
    ours += ["audit receipts/evaluate.json", "audit artifacts/train/adapter"]
    commands = {"dvc status": [sys.executable, "-m", "dvc", "status"]}
    commands |= {f"harness {line}": [*HARNESS, *line.split()] for line in ours}
    print_ratios(measure(commands, Path.cwd(), rounds=7), "dvc status")


if __name__ == "__main__":
    main()
