"""Run the study: `python -m benchmarks.serving {smollm2,qwen} FOLDER`.

It trains in FOLDER, and takes up what an earlier run left there.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from benchmarks.serving import projects
from benchmarks.serving.servers import cases, observe
from harness.receipts.codec import read_receipt

DRAWS = 20
_STARTS = {"smollm2": projects.start_smollm2, "qwen": projects.start_qwen}
_EXPORTS = [("peft",), ("merged",), ("gguf-lora",), ("gguf-lora", "q8_0"), ("gguf",)]
_EXPORTS += [("gguf", "q8_0"), ("gguf", "q4_k_m")]


def export_all(root: Path, exports: Path) -> None:
    (native,) = read_receipt(root / "receipts/evaluate.json").scoring.scores.values()
    rows: list[list[object]] = [["native", f"{native.correct} of {native.rows}", native.perplexity]]
    for form, *quantize in _EXPORTS:
        name = "-".join(["export", form, *quantize])
        if not (root / f"receipts/{name}.json").exists():
            flags = ["--format", form, *(f"--quantize={one}" for one in quantize), "--max-drop=1"]
            projects.run(root, "harness", "export", *flags, "-o", str(exports / name))
        receipt = read_receipt(root / f"receipts/{name}.json")
        (score,), check = receipt.scoring.scores.values(), receipt.export_check
        figures = [check.flipped.changed, check.divergence, check.bound] if check else []
        rows.append([name, f"{score.correct} of {score.rows}", score.perplexity, *figures])
    print(tabulate(rows, ["", "exact", "perplexity", "flipped", "divergence", "bound"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=_STARTS)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    folder = given.folder.absolute()
    root, exports, wrong = (folder / name for name in ("project", "exports", "wrong"))
    if not root.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _STARTS[given.model](root)
        projects.run(root, "dvc", "repro")
    export_all(root, exports)
    if not wrong.exists():
        projects.write_wrong_adapters(root, wrong)
    missed = False
    for kind, suffix in (("F16", ""), ("Q8_0", "-q8_0")):
        for name, case in cases(exports, wrong, suffix).items():
            seen = observe(root, case, range(DRAWS))
            outcomes = Counter(one.outcome for one in seen)
            found = [one.divergence or 0 for one in seen]
            scales = sorted({str(one.visible_scale) for one in seen})
            extent = f"{min(found):.3f} to {max(found):.3f} nats, bound {seen[0].bound:.3f}"
            print(f"{kind}, {name}: {dict(outcomes)}; {extent}; visible scale {scales}", flush=True)
            # Q8_0's own error may be larger than these two differences.
            is_subtle = suffix and name in ("scale 0.9", "an earlier checkpoint")
            missed |= set(outcomes) != {case.expected} and not is_subtle
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
