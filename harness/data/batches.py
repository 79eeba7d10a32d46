"""Batches of rows: right-padded, or packed end to end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from attrs import frozen

from harness.data.rows import Row
from harness.kernels.buckets import Bucket, filled_width
from harness.kernels.packing import Packing, send

T = TypeVar("T")


@frozen
class Batch:
    tokens: torch.Tensor
    places: torch.Tensor
    """Indices into the flattened tokens."""
    labels: dict[str, torch.Tensor]
    packing: Packing | None


def collate(rows: Sequence[Row], device: torch.device | str, *, packed: bool = False) -> Batch:
    lengths = [len(row.tokens) for row in rows]
    if packed:
        return _lay_out(rows, lengths, Packing.of(lengths, device), device)
    return _lay_out(rows, [max(lengths)] * len(rows), None, device)


def collate_filled(rows: Sequence[Row], device: torch.device | str) -> tuple[Bucket, Batch]:
    """Packed, and followed by rows with no label that bring it to the size of its bucket."""
    lengths = [len(row.tokens) for row in rows]
    bucket = Bucket.of(lengths)
    lengths += bucket.filler(lengths)
    return bucket, _lay_out(rows, lengths, Packing.of(lengths, device, bucket.longest), device)


def collate_widened(rows: Sequence[Row], device: torch.device | str, limit: int) -> Batch:
    """Right-padded to one of a few widths, which is no more than the model's `limit`."""
    width = min(limit, filled_width(max(len(row.tokens) for row in rows)))
    return _lay_out(rows, [width] * len(rows), None, device)


def _lay_out(
    rows: Sequence[Row], sizes: list[int], packing: Packing | None, device: torch.device | str
) -> Batch:
    """Each row starts a slot of its size. What is left of the slots holds zeros."""
    slots = np.array(sizes)
    offsets = slots.cumsum() - slots
    tokens = np.zeros(slots.sum(), dtype=np.int64)
    places = []
    for row, offset in zip(rows, offsets, strict=False):
        tokens[offset : offset + len(row.tokens)] = row.tokens
        places.append(offset + np.array(row.places))
    targets = [row.targets for row in rows]
    return Batch(
        tokens=send(tokens.reshape(1 if packing else len(rows), -1), device),
        places=send(np.concatenate(places), device),
        labels={
            head: send(np.concatenate([each[head] for each in targets]), device)
            for head in targets[0]
        },
        packing=packing,
    )


def shuffled_steps(
    rows: Sequence[T], size: int, seed: int, *, whole_epochs: bool = False
) -> Callable[[int], list[T]]:
    """Gives the rows of a step, counted from 1. Each epoch has its own order, and drops no row.

    An epoch's last step is filled from the next epoch, or with `whole_epochs` is left short.
    """

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        # The one generator whose stream NumPy promises never to change.
        return np.random.RandomState([seed, epoch]).permutation(len(rows))

    span = size * math.ceil(len(rows) / size) if whole_epochs else len(rows)

    def of_step(number: int) -> list[T]:
        drawn = (divmod(index, span) for index in range((number - 1) * size, number * size))
        return [rows[int(order(epoch)[index])] for epoch, index in drawn if index < len(rows)]

    return of_step


def micro_batches(
    rows: Sequence[Row], size: int | None, *, packed: bool = False, tokens: int | None = None
) -> list[list[Row]]:
    parts = split_by_length([len(row.tokens) for row in rows], size, packed=packed, tokens=tokens)
    return [[rows[index] for index in part] for part in parts]


def split_by_length(
    lengths: Sequence[int], size: int | None, *, packed: bool, tokens: int | None
) -> list[list[int]]:
    """Indices, in groups of at most `size` rows and `tokens` tokens. A longer row goes alone.

    Padded rows go with those of like length; packed ones are dealt out, for equal work.
    """
    ordered, size = sorted(range(len(lengths)), key=lengths.__getitem__), size or len(lengths)
    if not packed:
        return _fill_in_order(ordered, lengths, size, tokens or math.inf)
    count = math.ceil(len(lengths) / size)
    if tokens is None:
        return [ordered[first::count] for first in range(count)]
    count = max(count, math.ceil(sum(min(length, tokens) for length in lengths) / tokens))
    return _fill_the_lightest(ordered[::-1], lengths, size, tokens, count)


def _fill_in_order(
    shortest_first: Sequence[int], lengths: Sequence[int], size: int, tokens: float
) -> list[list[int]]:
    """Each row that joins is the longest so far, and the others are padded to its length."""
    parts: list[list[int]] = []
    for index in shortest_first:
        if not parts or len(parts[-1]) == size or (len(parts[-1]) + 1) * lengths[index] > tokens:
            parts.append([])
        parts[-1].append(index)
    return parts


def _fill_the_lightest(
    longest_first: Sequence[int], lengths: Sequence[int], size: int, tokens: int, least: int
) -> list[list[int]]:
    parts = [[index] for index in longest_first[:least]]
    loads = [lengths[index] for index in longest_first[:least]]
    for index in longest_first[least:]:
        open_ones = (n for n, part in enumerate(parts) if len(part) < size)
        lightest = min(open_ones, key=loads.__getitem__, default=None)
        if lightest is None or loads[lightest] + lengths[index] > tokens:
            parts.append([index])
            loads.append(lengths[index])
        else:
            parts[lightest].append(index)
            loads[lightest] += lengths[index]
    return parts
