"""Learns a threshold. TOY_DRIFT stands for an input that nobody declared."""

import json
import os
import struct

from lib.kernel import step

import harness

with harness.stage(packages=()) as run:
    weight, rows = 0.0, ["step,loss,lr,link"]
    for number in range(1, 5):
        weight = step(weight, run.config["train"]["lr"])
        weight += number == int(os.environ.get("TOY_DRIFT", "0"))
        rows.append(f"{number},0,0,{weight.hex()}")
    header = {
        name: {"dtype": "F32", "shape": [1], "data_offsets": [4 * index, 4 * index + 4]}
        for index, name in enumerate(["q.lora_A.weight", "q.lora_B.weight"])
    }
    encoded = json.dumps(header).encode()
    run.output("artifacts/train/adapter/adapter_model.safetensors").write_bytes(
        struct.pack("<Q", len(encoded)) + encoded + struct.pack("<2f", 1.0, weight)
    )
    config = {"r": 1, "lora_alpha": 2, "target_modules": ["k", "q"]}
    run.output("artifacts/train/adapter/adapter_config.json").write_text(json.dumps(config))
    run.output("artifacts/train/steps.csv").write_text("\n".join(rows) + "\n")
    run.report(backends={"step": {"backend": "python", "calls": 4}})
