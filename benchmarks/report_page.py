"""How long Chromium takes to open a report: `python -m benchmarks.report_page`.

The rows are made up, and every one of them has flipped, which makes the page as large as it gets.
"""

import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from attrs import evolve
from playwright.sync_api import sync_playwright

from harness.cli.render.html.pages import report_page
from harness.evaluation.metrics import score_head
from harness.evaluation.report import write_predictions
from harness.identity.files import digest_file
from harness.publish.chain import Checked, check_chain
from harness.publish.evidence import Evidence, chain_of
from harness.receipts.codec import read_receipt

_ROOT = Path(__file__).parents[1]
_PREDICTIONS = "artifacts/evaluate/predictions.jsonl"
_TIMES = 5


def find_chromium() -> str:
    names = ("chromium", "chromium-browser", "google-chrome")
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise RuntimeError(f"none of {', '.join(names)} is on PATH")


def page_of(rows: list[dict[str, Any]], folder: Path) -> Path:
    """The report of this repository's own run, with these rows in place of its predictions."""
    receipts = {one.id: one for one in map(read_receipt, (_ROOT / "receipts").glob("*.json"))}
    real = read_receipt(_ROOT / "receipts/evaluate.json")
    write_predictions(path := folder / "predictions.jsonl", rows)
    scores = {head: score_head(rows, head).as_json() for head in rows[0]["label"]}
    results = {"adapter": real.scoring.adapter, "scores": scores, "predictions": _PREDICTIONS}
    score = evolve(real, results=results, outputs={_PREDICTIONS: {"sha256": digest_file(path)}})
    files = {_PREDICTIONS: path, "artifacts/train/steps.csv": _ROOT / "artifacts/train/steps.csv"}
    evidence = Evidence(score, chain_of(score, receipts.get), lambda _, x, __: files.get(x), {})
    checked = check_chain(evidence, Checked())
    (page := folder / "report.html").write_text(report_page(checked, "The rows are made up."))
    return page


def made_up(count: int, *, answers: bool) -> list[dict[str, Any]]:
    draw = random.Random(0)

    def row(number: int) -> dict[str, Any]:
        label, other = (f"class {index}" for index in draw.sample(range(150), 2))
        if answers:
            label, other = (draw.randbytes(250).hex(" ", 3) for _ in range(2))
        was, now = (other, label) if draw.random() < 0.9 else (label, other)
        columns = {"label": label, "predicted": now, "base": was}
        found: dict[str, Any] = {key: {"head": text} for key, text in columns.items()}
        return found | {"id": str(number)} | ({"cut_off": False} if answers else {})

    return list(map(row, range(count)))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        browser, least = driver.chromium.launch(executable_path=find_chromium()), None
        for count, answers in ((1_000, False), (100_000, False), (100_000, True)):
            path, opening, filtering = (
                page_of(made_up(count, answers=answers), Path(scratch)),
                [],
                [],
            )
            for _ in range(_TIMES):
                page, start = browser.new_page(), time.perf_counter()
                page.goto(path.as_uri())
                page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
                opening.append(time.perf_counter() - start)
                page.fill("#words", "777")
                filtering.append(time.perf_counter() - start - opening[-1])
                page.close()
            opened = statistics.median(opening)
            least, kind = least or opened, "answers" if answers else "labels"
            print(
                f"{count:,} {kind}: {path.stat().st_size / 1e6:.1f} MB, "
                f"opens in {opened:.2f} s ({opened / least:.1f} times the first), "
                f"first filter {statistics.median(filtering):.2f} s"
            )


if __name__ == "__main__":
    main()
