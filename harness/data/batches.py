"""Rows of tokens, and right-padded batches of them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from attrs import frozen
from tokenizers import Tokenizer

from harness.data.examples import Example
from harness.data.tokens import encode

MISSING = -1


@frozen
class Row:
    tokens: list[int]
    labels: dict[str, int]
    """The class for each head, or MISSING."""


@frozen
class Batch:
    tokens: torch.Tensor
    lengths: torch.Tensor
    labels: dict[str, torch.Tensor]


def encode_rows(
    examples: Sequence[Example], tokenizer: Tokenizer, classes: Mapping[str, Sequence[str]]
) -> list[Row]:
    """A label that is not among the classes is MISSING here, and can never be predicted."""
    indices: dict[str, dict[str | None, int]] = {
        head: {name: index for index, name in enumerate(names)} for head, names in classes.items()
    }
    encoded = encode(tokenizer, [example.text for example in examples])
    return [
        Row(tokens, {head: indices[head].get(example.labels[head], MISSING) for head in classes})
        for example, tokens in zip(examples, encoded, strict=True)
    ]


def collate(rows: Sequence[Row], device: torch.device | str) -> Batch:
    width = max(len(row.tokens) for row in rows)
    padded = [row.tokens + [0] * (width - len(row.tokens)) for row in rows]
    return Batch(
        tokens=torch.tensor(padded, device=device),
        lengths=torch.tensor([len(row.tokens) for row in rows], device=device),
        labels={
            head: torch.tensor([row.labels[head] for row in rows], device=device)
            for head in rows[0].labels
        },
    )


def shuffled_steps(rows: Sequence[Row], size: int, seed: int) -> Iterator[list[Row]]:
    """Each step's rows, without end: every epoch has its own order, and no row is dropped."""
    generator = torch.Generator().manual_seed(seed)
    waiting: list[int] = []
    while True:
        while len(waiting) < size:
            waiting += torch.randperm(len(rows), generator=generator).tolist()
        yield [rows[index] for index in waiting[:size]]
        del waiting[:size]


def micro_batches(rows: Sequence[Row], size: int) -> list[list[Row]]:
    """Rows of like length go together, which leaves the least padding."""
    ordered = sorted(rows, key=lambda row: len(row.tokens))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
