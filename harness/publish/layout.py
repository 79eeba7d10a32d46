"""Which files a bundle holds, and where. That follows from its receipts alone."""

import posixpath
import re
from collections.abc import Iterator

from attrs import frozen

from harness.project.layout import CURVE, STEPS
from harness.publish.evidence import Evidence, files_read
from harness.receipts.receipt import Receipt
from harness.review import scores

MANIFEST = "harness-bundle.json"
CARD, BOM, REPORT, SIGNATURE = "README.md", "bom.cdx.json", "report.html", "model.sig"
RECEIPTS = "evidence/receipts"
MODEL_README = "evidence/model-README.md"
"""The card takes the place of the model's own README, whose digest the receipts have."""
ADDED_BY_A_HUB = (".gitattributes", ".cache", ".git")


@frozen
class Recorded:
    """A file that a receipt has the digest of, under the name that it has there."""

    receipt: Receipt
    name: str
    sha256: str


def receipt_file(receipt: Receipt) -> str:
    return f"{RECEIPTS}/{re.sub('[^A-Za-z0-9_-]', '_', receipt.stage)}-{receipt.id[:12]}.json"


def scored_weights(score: Receipt) -> str | None:
    """The name of the adapter's tensors among the inputs."""
    adapter, read = score.scoring.adapter, score.inputs.artifacts
    return next(
        (x for x in read if adapter and read[x].get("adapter") == adapter and "/" in x), None
    )


def model_files(evidence: Evidence) -> dict[str, Recorded]:
    """The files that were scored."""
    score = evidence.score
    if check := score.export_check:
        files = {name: (name, digests.get("sha256")) for name, digests in check.files.items()}
    else:
        folder, read = posixpath.dirname(scored_weights(score) or ""), files_read(score)
        inside = [name for name in read if folder and name.startswith(f"{folder}/")]
        files = {name.removeprefix(f"{folder}/"): (name, read[name]) for name in inside}
    return {
        MODEL_README if place == CARD else place: Recorded(score, name, str(sha256))
        for place, (name, sha256) in files.items()
    }


def prediction_files(evidence: Evidence) -> dict[str, Recorded]:
    runs = {"evaluate": evidence.native}
    runs |= {"export": evidence.score} if evidence.score.export_check else {}
    return {
        f"evidence/{role}/{prefix or 'predictions.'}jsonl": _output(run, name)
        for role, run in runs.items()
        for prefix, split in scores.splits(run).items()
        if (name := scores.predictions_name(run, split))
    }


def recorded_files(evidence: Evidence, *, predictions: bool) -> dict[str, Recorded]:
    rows = prediction_files(evidence) if predictions else {}
    return model_files(evidence) | dict(_curves(evidence)) | rows


def _curves(evidence: Evidence) -> Iterator[tuple[str, Recorded]]:
    for name in (STEPS, CURVE):
        if (training := evidence.training) and name in training.outputs:
            yield f"evidence/train/{posixpath.basename(name)}", _output(training, name)


def _output(receipt: Receipt, name: str) -> Recorded:
    return Recorded(receipt, name, receipt.outputs[name]["sha256"])
