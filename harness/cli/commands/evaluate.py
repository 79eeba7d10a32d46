"""`harness evaluate`: a score with a receipt, for an adapter trained anywhere."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.output import JsonFlag, finish
from harness.cli.render.adapters import install_notes, name_base, name_origin
from harness.config.structuring import structure
from harness.errors import require_train_extra
from harness.evaluation.report import score_table
from harness.receipts.results import ScoreResults

_RECOGNISED = {
    "digest": "the adapter's own, by digest",
    "name": "the adapter's own, by name only",
    "assertion": "the adapter's own, by your word only",
    "nothing": "unchecked: the adapter names no base",
}


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


def evaluate(
    base: Annotated[str, _option("The base model's folder, or its name on the hub.")],
    adapter: Annotated[Path, _option("The PEFT adapter's folder.")],
    data: Annotated[Path, _option("Labelled rows, as JSON Lines or CSV.")],
    text: Annotated[str, typer.Option(help="The column of texts.")] = "text",
    label: Annotated[
        list[str] | None, _option("A column of labels. Default: the adapter's heads, or `label`.")
    ] = None,
    classes: Annotated[str, _option("Class names in the logits' order, with commas.")] = "",
    tokenizer: Annotated[Path | None, _option("Default: the adapter's, or the base's.")] = None,
    arithmetic: Annotated[str, typer.Option(help="native, peft or merged.")] = "native",
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    delta: Annotated[str, typer.Option(help="torch, or fused: gated, then used.")] = "torch",
    graphs: Annotated[bool, _option("Replay CUDA graphs.", "--graphs")] = False,
    batch: Annotated[int, typer.Option(help="Sequences in a batch.")] = 64,
    threads: Annotated[int, typer.Option(help="CPU threads.")] = 2,
    base_name: Annotated[str | None, _option("The name by which the adapter knows it.")] = None,
    revision: Annotated[
        str | None, _option("Of a base on the hub. Default: the adapter's.")
    ] = None,
    round_base: Annotated[bool, _option("Round a wider base to BF16.", "--round-base")] = False,
    name: Annotated[str, typer.Option(help="Writes receipts/NAME.json.")] = "score",
    as_json: JsonFlag = False,
) -> None:
    """Score an adapter, with a receipt. Under torchrun, the model is sharded over the ranks."""
    require_train_extra()
    from harness.standalone.evaluate import Config, Paths, evaluate_adapter

    values = {
        "runtime": {"device": device, "threads": threads},
        "evaluate": {"batch": batch, "arithmetic": arithmetic, "delta": delta, "graphs": graphs},
        "text": text,
        "labels": label or [],
        "classes": [part.strip() for part in classes.split(",")] if classes else [],
        "base_name": base_name,
        "round_base": round_base,
    }
    paths = Paths(base, adapter, data, tokenizer, revision)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        run = evaluate_adapter(name, paths, structure(values, Config))
    if run.receipt is not None:  # rank 0 reports
        receipt = f"receipts/{name}.json"
        lines = _lines(ScoreResults.read(run.results), receipt)
        finish(lines, as_json=as_json, receipt=receipt, **run.results)


def _lines(results: ScoreResults, receipt: str) -> Iterator[str]:
    yield from score_table(results)
    yield ""
    yield f"adapter     {results.adapter!s:.12}, {name_origin(results)}"
    recognised = _RECOGNISED[results.install["base_recognised_by"]]
    yield f"base        {results.base['weights'][:12]}, {name_base(results)}, {recognised}"
    yield f"arithmetic  {results.arithmetic}"
    yield from (f"note        {note}" for note in install_notes(results))
    for head, count in results.unseen_labels.items():
        if count:
            yield f"note        {count} labels of {head} are not its classes, and count as wrong"
    yield f"receipt     {receipt}"
