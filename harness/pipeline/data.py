"""Read, check and split the rows. For the tiny base, train a tokenizer on the train split."""

import logging
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from harness.config import TINY, Data, Model
from harness.data.examples import digest_rows, write_examples
from harness.data.overlap import count_repeated, count_shared
from harness.data.splits import Splits
from harness.data.tokens import train_tokenizer
from harness.errors import printable
from harness.receipts.external_inputs import data_files
from harness.recording.stage import stage
from harness.tasks import TASKS

logger = logging.getLogger(__name__)


@frozen
class Config:
    data: Data
    model: Model


def main() -> None:
    with stage(
        Config, packages=["tokenizers"], outside=lambda config: data_files(config.data)
    ) as run:
        data = run.config.data
        files = {role.removeprefix("data."): path for role, path in data_files(data).items()}
        splits = TASKS[data.task].load_splits(data, files)
        for name, rows in splits.items():
            write_examples(run.output(f"artifacts/data/{name}.jsonl"), rows)
        if run.config.model.base == TINY:
            tokenizer = train_tokenizer(text for row in splits["train"] for text in row.texts())
            tokenizer.save(str(run.output("artifacts/data/tokenizer.json")))
            run.report(vocabulary=tokenizer.get_vocab_size())
        run.report(**describe(splits, data))
        logger.info("\n".join(summarise(run.results)))


def describe(splits: Splits, data: Data) -> dict[str, Any]:
    present = {name: rows for name, rows in splits.items() if rows}
    return {
        "splits": {
            name: {"rows": len(rows), "digest": digest_rows(rows)} for name, rows in present.items()
        },
        "shared_rows": count_shared(splits),
        "repeated_rows": count_repeated(splits),
    } | TASKS[data.task].describe_splits(splits, data)


def summarise(results: dict[str, Any]) -> Iterator[str]:
    for name, split in results["splits"].items():
        facts = [f"rows {split['rows']:,}", f"digest {split['digest'][:8]}"]
        for other, rows in results["shared_rows"].get(name, {}).items():
            facts.append(f"also in {other} {rows:,}")
        if turns := results.get("untrained_turns", {}).get(name):
            facts.append(f"assistant turns neither trained nor scored {turns:,}")
        if heads := results.get("unseen_labels", {}).get(name):
            unseen = [_word_unseen(head, found) for head, found in heads.items() if found["rows"]]
            facts.append(f"with a label unseen in training {', '.join(unseen) or 0}")
        if repeated := results["repeated_rows"].get(name):
            facts.append(f"repeating an earlier row {repeated:,}")
        yield f"data: {name}: {'; '.join(facts)}"
    if any(results.get("untrained_turns", {}).values()):
        yield (
            "data: only a chat's last message is trained or scored; to use an earlier answer, "
            "add a row that ends in it"
        )
    for head, groups in results.get("alike_labels", {}).items():
        for group in groups:
            yield f"data: {printable(head)}: {' and '.join(map(repr, group))} are separate classes"


def _word_unseen(head: str, found: dict[str, Any]) -> str:
    return f"{found['rows']:,} in {printable(head)} (as {found['labels'][0]!r})"
