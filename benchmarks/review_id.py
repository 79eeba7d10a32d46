"""`harness id` on 4 GiB of weights. Target: 0.8 of cores × one core's SHA-256 rate, in 300 MB.

python -m benchmarks.review_id [a Python that has model-signing]
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.review_timing import HARNESS, measure, spread
from harness.identity.files import usable_cores

TENSORS, TENSOR_BYTES, SHARDS = 128, 32 << 20, 4
TOTAL = TENSORS * TENSOR_BYTES

# It hashes one buffer over and over, so it reads no file and copies nothing.
ONE_CORE = f"""
import hashlib
sha256, block = hashlib.sha256(), bytes(1 << 20)
for _ in range({TOTAL >> 20}): sha256.update(block)
"""
MODEL_SIGNING = "import sys, model_signing; model_signing.hashing.hash(sys.argv[1])"


def write_model(folder: Path, shards: int) -> None:
    folder.mkdir()
    data = os.urandom(TENSOR_BYTES)
    for shard in range(shards):
        header = {
            f"layers.{shard}.{n}.weight": {
                "dtype": "BF16",
                "shape": [TENSOR_BYTES // 2],
                "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES],
            }
            for n in range(TENSORS // shards)
        }
        encoded = json.dumps(header).encode()
        with (folder / f"model-{shard}.safetensors").open("wb") as stream:
            stream.write(len(encoded).to_bytes(8, "little") + encoded)
            stream.writelines(data for _ in header)
            os.fsync(stream.fileno())


def main() -> None:
    commands = {"one core's SHA-256": [sys.executable, "-c", ONE_CORE]}
    for target in ("single", "sharded", "single/model-0.safetensors"):
        commands[f"harness id {target}"] = [*HARNESS, "id", target]
    for python in sys.argv[1:]:
        for target in ("single", "sharded"):
            commands[f"model-signing {target}"] = [python, "-c", MODEL_SIGNING, target]
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch, "single"), 1)
        write_model(Path(scratch, "sharded"), SHARDS)
        samples = measure(commands, Path(scratch), rounds=3)
    ideal = [sample.seconds / usable_cores() for sample in samples["one core's SHA-256"]]
    for name, taken in samples.items():
        shares = [best / sample.seconds for best, sample in zip(ideal, taken, strict=True)]
        rate = TOTAL / 1e9 / statistics.median(sample.seconds for sample in taken)
        memory = max(sample.megabytes for sample in taken)
        busy = statistics.median(sample.cpu_seconds / sample.seconds for sample in taken)
        print(f"{name:<40}{rate:5.2f} GB/s   {spread(shares)} of all cores", end="   ")
        print(f"{busy:.2f} cores busy   at most {memory:.0f} MB")


if __name__ == "__main__":
    main()
