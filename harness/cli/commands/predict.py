"""`harness predict`: labels or answers for rows that have none, with a receipt."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from harness.cli.commands.scoring import (
    BaseFormat,
    BaseName,
    Chat,
    ChatTemplate,
    Family,
    Format,
    MaxNewTokens,
    Revision,
    RoundBase,
    Tokenizer,
    provenance_lines,
    split_classes,
    warnings_worded,
)
from harness.cli.output import JsonFlag, finish, option
from harness.cli.render.text import count, percent, table
from harness.errors import UsageError, require_train_extra
from harness.evaluation.metrics import CUT, Prediction
from harness.receipts.results import PredictResults

logger = logging.getLogger(__name__)

_OUTSIDE = (
    "the file is outside the project: the receipt has its digest, and `verify` cannot check it"
)


def predict(
    data: Annotated[Path | None, option("A file, a folder of shards, or a glob.")] = None,
    out: Annotated[Path | None, option("A .jsonl or .csv file to write.", "-o", "--output")] = None,
    text: Annotated[list[str] | None, option("A text, in place of --data. Repeatable.")] = None,
    adapter: Annotated[Path | None, option("Default: the pipeline's.")] = None,
    base: Annotated[str | None, option("Default: the project's, or the adapter's.")] = None,
    column: Annotated[str | None, option("The column of texts, prompts or chats.")] = None,
    shape: Format = None,
    classes: Annotated[str, option("For an adapter that lists none, with commas.")] = "",
    max_new_tokens: MaxNewTokens = None,
    chat: Chat = None,
    chat_template: ChatTemplate = None,
    thinking: Annotated[bool | None, option("In a chat. Default: as it was trained.")] = None,
    tokenizer: Tokenizer = None,
    arithmetic: Annotated[str | None, option("Default: evaluate.arithmetic.")] = None,
    device: Annotated[str | None, option("Default: runtime.device.")] = None,
    batch: Annotated[int | None, option("Default: evaluate.batch.")] = None,
    threads: Annotated[int | None, option("Default: runtime.threads.")] = None,
    base_name: BaseName = None,
    revision: Revision = None,
    round_base: RoundBase = False,
    base_format: BaseFormat = None,
    family: Family = "auto",
    name: Annotated[
        str | None, option("Writes receipts/NAME.json. Default: predict, or predict-text.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict labels, or generate answers, for new rows, with a receipt."""
    if bool(data) == bool(text):
        raise UsageError('give either --data FILE -o OUT, or --text "..."')
    if data and not out:
        raise UsageError("name the file to write with -o, such as -o predictions.jsonl")
    if text and (column or shape):
        raise UsageError("--column and --format describe the file of --data")
    require_train_extra()
    from harness.standalone.predict.command import Asked, predict_rows
    from harness.standalone.predict.setup import Request

    request = Request(
        adapter=adapter,
        base=base,
        revision=revision,
        tokenizer=tokenizer,
        chat_template=chat_template,
        chat=chat,
        classes=tuple(split_classes(classes)),
        base_name=base_name,
        round_base=round_base,
        family=family,
        runtime={"device": device, "threads": threads},
        evaluate={"arithmetic": arithmetic, "batch": batch, "max_new_tokens": max_new_tokens}
        | {"base_format": base_format},
    )
    # Trying a text must not replace the receipt of a file of predictions.
    name = name or ("predict" if out else "predict-text")
    with warnings_worded():
        run, rows = predict_rows(
            name, request, Asked(data, text or (), column, shape, thinking), out
        )
    if run.receipt is None:  # rank 0 reports
        return
    results, receipt = PredictResults.read(run.results), f"receipts/{name}.json"
    notes = [f"note        {note}" for note in _notes(results)]
    if out:
        notes += [] if run.receipt.outputs else [f"note        {_OUTSIDE}"]
        wrote = f"predicted   {count(len(rows), 'row')}, in {out}"
        lines = [wrote, *provenance_lines(results), *notes, f"receipt     {receipt}"]
        finish(lines, as_json=as_json, receipt=receipt, **run.results)
    # Standard output has the answers alone, so that it can be piped.
    logger.info("\n".join([*notes, f"receipt     {receipt}"]))
    finish(_answers(rows), as_json=as_json, receipt=receipt, predictions=rows, **run.results)


def _notes(results: PredictResults) -> Iterator[str]:
    if results.skipped_rows:
        yield f"skipped, as data.skip_bad_rows asks: {count(results.skipped_rows, 'row')}"
    if results.truncated:
        yield f"cut to the length that the adapter takes: {count(results.truncated, 'row')}"
    if results.cut_off:
        cut = count(results.cut_off, "text")
        yield f"cut off before a stop token, and marked with {CUT}: {cut}; see --max-new-tokens"


def _answers(rows: Sequence[Prediction]) -> Iterator[str]:
    for number, row in enumerate(rows):
        yield from [""] * bool(number)
        if shares := row.get("probabilities"):
            chosen = row["predicted"].items()
            yield from table([(head, one, percent(shares[head][one])) for head, one in chosen])
        else:
            (answer,) = row["predicted"].values()
            yield from answer.expandtabs().split("\n")
