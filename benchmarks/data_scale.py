"""The data stage's time and peak memory at 100,000 and at 1,000,000 rows, for each format.

python -m benchmarks.data_scale [csv] [jsonl] [json] [parquet]
"""

import csv
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness.config import Data
from harness.data.examples import write_examples
from harness.pipeline.data import describe
from harness.tasks import TASKS

SIZES = (100_000, 1_000_000)


def made_up_rows(count: int) -> Iterator[dict[str, str]]:
    chance = random.Random(0)
    words = [f"w{index}" for index in range(5000)]
    for index in range(count):
        text = " ".join(chance.choices(words, k=12))
        yield {"text": text, "intent": f"intent {index % 150}", "domain": f"domain {index % 10}"}


def write(path: Path, count: int) -> None:
    rows = made_up_rows(count)
    if path.suffix == ".parquet":
        import pyarrow
        from pyarrow import parquet

        parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as stream:
        if path.suffix == ".csv":
            writer = csv.DictWriter(stream, ["text", "intent", "domain"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), stream)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path) -> tuple[float, float]:
    """CPU seconds, and the MiB by which the peak rises, to read, split, write and describe."""
    data = Data(train=str(path), validation=0.1, test=0.1, text="text", labels=("intent", "domain"))
    start, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    splits = TASKS[data.task].load_splits(data, {"train": path})
    for name, rows in splits.items():
        write_examples(path.with_name(f"{name}.out"), rows)
    describe(splits, data)
    risen = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak
    return time.process_time() - start, risen / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    print(f"format   {SIZES[0]:>20,} rows {SIZES[1]:>16,} rows   time ratio   memory ratio")
    # A process a task, for a peak cannot be reset.
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for kind in sys.argv[1:] or ("csv", "jsonl", "json", "parquet"):
            path, figures = Path(folder, f"rows.{kind}"), []
            for size in SIZES:
                pool.submit(write, path, size).result()
                figures.append(pool.submit(measure, path).result())
            cells = "".join(f"{seconds:10.1f} s {memory:5.0f} MiB" for seconds, memory in figures)
            time_ratio, memory_ratio = (
                large / small for small, large in zip(*figures, strict=True)
            )
            print(f"{kind:12}{cells}{time_ratio:13.1f}{memory_ratio:15.1f}", flush=True)


if __name__ == "__main__":
    main()
