import json
import struct

import harness
from harness.evaluation.metrics import score_head
from harness.identity.adapter import digest_adapter
from harness.identity.roles import score_identity

with harness.stage(packages=()) as run:
    folder = run.input("artifacts/train/adapter")
    (threshold,) = struct.unpack("<f", (folder / "adapter_model.safetensors").read_bytes()[-4:])
    rows = [
        {
            "id": number,
            "label": {"size": "big" if number >= 10 else "small"},
            "predicted": {"size": "big" if number >= threshold else "small"},
        }
        for number in map(int, run.input("artifacts/data/test.txt").read_text().split())
    ]
    adapter, test = digest_adapter(folder), run.inputs.artifacts["artifacts/data/test.txt"]
    identity = score_identity(adapter, test["sha256"])
    score = score_head(rows, "size").as_json() | {"identity": identity, "label": "adapted"}
    predictions = "artifacts/evaluate/predictions.jsonl"
    run.output(predictions).write_text("".join(json.dumps(row) + "\n" for row in rows))
    metrics = {"size": {"accuracy": score["accuracy"]}}
    run.output("artifacts/evaluate/metrics.json").write_text(json.dumps(metrics) + "\n")
    run.report(adapter=adapter, rows=test["sha256"], identities={"size": adapter})
    run.report(predictions=predictions, scores={"size": score})
