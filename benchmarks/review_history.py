"""audit over 10,000 commits with 1,000 receipts, beside `git log -- receipts`. Target: under 5.

The receipts are variations of this project's own, so they have a real one's size.
After `dvc repro`: python -m benchmarks.review_history [REVISION]

With a revision, its receipts are used, for it may not read later ones, and its audit is timed too.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from attrs import evolve

from benchmarks.review_timing import HARNESS, check_out, measure, print_ratios
from harness.identity.canonical import digest_value
from harness.receipts.codec import encode, read_receipt
from harness.receipts.receipt import Receipt

COMMITS, RUNS = 10_000, 500  # each run has a train and an evaluate receipt


def vary(train: Receipt, evaluate: Receipt, run: int) -> tuple[Receipt, Receipt]:
    adapter = {"adapter": digest_value(run)}
    outputs = {name: d | adapter if "adapter" in d else d for name, d in train.outputs.items()}
    inputs = evolve(train.inputs, params=train.inputs.params | {"run": run})
    train = evolve(train, inputs=inputs, outputs=outputs, results=train.results | adapter)
    inputs = evolve(evaluate.inputs, upstream=evaluate.inputs.upstream | {"train": train.id})
    return train, evolve(evaluate, inputs=inputs, results=evaluate.results | adapter)


def history(project: Path) -> Iterator[bytes]:
    """The project's files, and then commits that each edit a note, as `git fast-import` reads."""
    tracked = subprocess.check_output(["git", "ls-files"], cwd=project, text=True).splitlines()
    files = {name: (project / name).read_bytes() for name in tracked}
    last = [read_receipt(project / f"receipts/{stage}.json") for stage in ("train", "evaluate")]
    for number in range(COMMITS):
        files[f"notes/{number % 100}.txt"] = b"%d\n" % number
        if number % (COMMITS // RUNS) == 1:
            files |= {f"receipts/{r.stage}.json": encode(r) for r in vary(last[0], last[1], number)}
        when = 1_700_000_000 + number
        yield b"commit refs/heads/main\ncommitter B <b@example.invalid> %d +0000\ndata 0\n" % when
        for name, content in files.items():
            yield b"M 644 inline %s\ndata %d\n%s\n" % (name.encode(), len(content), content)
        files = {}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as other:
        project = check_out(sys.argv[1], Path(other)) if sys.argv[1:] else Path.cwd()
        for command, stream in (
            ("init -q -b main", b""),
            ("fast-import --quiet", b"".join(history(project))),
            ("repack -adfq", b""),  # as a clone has it, and not as fast-import leaves it
            ("checkout -q main", b""),
        ):
            subprocess.run(["git", *command.split()], cwd=scratch, input=stream, check=True)
        oldest = digest_value(1)[:12]
        commands = {
            "git log": ["git", "log", "--", "receipts"],
            "harness audit": [*HARNESS, "audit"],
            "harness audit receipts/evaluate.json": [*HARNESS, "audit", "receipts/evaluate.json"],
            "harness audit OLDEST_ADAPTER": [*HARNESS, "audit", oldest],
        }
        if sys.argv[1:]:
            commands["the revision's audit"] = ["env", f"PYTHONPATH={project}", *HARNESS, "audit"]
        samples = measure(commands, Path(scratch), rounds=9)
    print_ratios(samples, "git log")
    if sys.argv[1:]:
        pair = {name: samples[name] for name in ("the revision's audit", "harness audit")}
        print_ratios(pair, "the revision's audit")


if __name__ == "__main__":
    main()
