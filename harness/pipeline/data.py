"""Read, check and split the rows. For the tiny base, train a tokenizer on the train split."""

import logging
from collections.abc import Iterator
from typing import Any

from attrs import frozen

from harness.config import TINY, Data, Model
from harness.data.examples import class_names, digest_rows, write_examples
from harness.data.overlap import count_repeated, count_shared, count_untrained_turns
from harness.data.splits import Splits, all_texts, count_unseen, find_alike, load_splits
from harness.data.tokens import train_tokenizer
from harness.receipts.external_inputs import data_files
from harness.recording.stage import stage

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
        splits = load_splits(data, files)
        for name, rows in splits.items():
            write_examples(run.output(f"artifacts/data/{name}.jsonl"), rows)
        if run.config.model.base == TINY:
            tokenizer = train_tokenizer(all_texts(splits["train"]))
            tokenizer.save(str(run.output("artifacts/data/tokenizer.json")))
            run.report(vocabulary=tokenizer.get_vocab_size())
        run.report(**describe(splits, data))
        logger.info("\n".join(summarise(run.results)))


def describe(splits: Splits, data: Data) -> dict[str, Any]:
    present = {name: rows for name, rows in splits.items() if rows}
    results: dict[str, Any] = {
        "splits": {
            name: {"rows": len(rows), "digest": digest_rows(rows)} for name, rows in present.items()
        },
        "shared_rows": count_shared(splits),
        "repeated_rows": count_repeated(splits),
    }
    if data.messages:
        results["untrained_turns"] = count_untrained_turns(splits)
    if data.task == "classify":
        train = present.pop("train")
        classes = class_names(train)
        results["classes"] = {head: len(names) for head, names in classes.items()}
        results["alike_labels"] = {head: find_alike(names) for head, names in classes.items()}
        results["unseen_labels"] = {name: count_unseen(train, present[name]) for name in present}
    return results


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
            yield f"data: {_shown(head)}: {' and '.join(map(repr, group))} are separate classes"


def _word_unseen(head: str, found: dict[str, Any]) -> str:
    return f"{found['rows']:,} in {_shown(head)} (as {found['labels'][0]!r})"


def _shown(head: str) -> str:
    return head if head.isprintable() else repr(head)
