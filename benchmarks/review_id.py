"""`harness id` on a model's weights. Target: 0.85 of cores × one core's SHA-256 rate, in 300 MB."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.review_timing import HARNESS, measure, spread
from harness.identity.files import usable_cores

TENSOR_BYTES, SHARDS = 32 << 20, 4

# It hashes one buffer over and over, so it reads no file and copies nothing.
ONE_CORE = """
import hashlib, sys
sha256, block = hashlib.sha256(), bytes(1 << 20)
for _ in range(int(sys.argv[1]) << 10): sha256.update(block)
"""
MODEL_SIGNING = "import sys, model_signing; model_signing.hashing.hash(sys.argv[1])"


def write_model(folder: Path, gib: int, shards: int) -> None:
    folder.mkdir()
    data = os.urandom(TENSOR_BYTES)
    for shard in range(shards):
        header = {
            f"layers.{shard}.{n}.weight": {
                "dtype": "BF16",
                "shape": [TENSOR_BYTES // 2],
                "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES],
            }
            for n in range((gib << 30) // TENSOR_BYTES // shards)
        }
        encoded = json.dumps(header).encode()
        with (folder / f"model-{shard}.safetensors").open("wb") as stream:
            stream.write(len(encoded).to_bytes(8, "little") + encoded)
            stream.writelines(data for _ in header)
            os.fsync(stream.fileno())


def report(gib: int, shards: int, signer: str | None) -> None:
    commands = {
        "one core's SHA-256": [sys.executable, "-c", ONE_CORE, str(gib)],
        "harness id, the folder": [*HARNESS, "id", "model"],
    }
    if shards == 1:
        commands["harness id, the file"] = [*HARNESS, "id", "model/model-0.safetensors"]
    if signer:
        commands["model-signing"] = [signer, "-c", MODEL_SIGNING, "model"]
    print(f"\n{gib} GiB, shards: {shards}")
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch, "model"), gib, shards)
        samples = measure(commands, Path(scratch), rounds=3)
    ideal = [sample.seconds / usable_cores() for sample in samples["one core's SHA-256"]]
    for name, taken in samples.items():
        shares = [best / sample.seconds for best, sample in zip(ideal, taken, strict=True)]
        rate = (gib << 30) / 1e9 / statistics.median(sample.seconds for sample in taken)
        memory = max(sample.megabytes for sample in taken)
        busy = statistics.median(sample.cpu_seconds / sample.seconds for sample in taken)
        print(f"{name:<28}{rate:5.2f} GB/s   {spread(shares)} of all cores", end="   ")
        print(f"{busy:.2f} cores busy   at most {memory:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="one that has model-signing, to compare with")
    parser.add_argument("--large", type=int, metavar="GIB", help="also a sharded model this large")
    given = parser.parse_args()
    for size in [(4, 1), (4, SHARDS), *([(given.large, SHARDS)] if given.large else [])]:
        report(*size, given.python)
