"""The graph in which each receipt cites those of its upstream stages."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from harness.receipts.receipt import Receipt

Key = TypeVar("Key")
LookUp = Callable[[str], Receipt | None]
"""The receipt with this id, if it is to be had."""


def walk(
    start: Iterable[Key],
    find: Callable[[Key], Receipt | None],
    cited_by: Callable[[Receipt], Iterable[Key]],
) -> Iterator[tuple[Key, Receipt | None]]:
    """Each key once, the nearest first, with its receipt or with None if that is lost."""
    waiting, seen = list(start), set()
    for key in waiting:
        if key not in seen:
            seen.add(key)
            yield key, (receipt := find(key))
            waiting += cited_by(receipt) if receipt else ()


def ancestors(receipt: Receipt, find: LookUp) -> Iterator[Receipt | None]:
    ids = walk(receipt.inputs.upstream.values(), find, lambda one: one.inputs.upstream.values())
    return (ancestor for _, ancestor in ids)


def in_order(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Each after the stages that it cites, or whose files it reads; otherwise by name."""
    waiting = dict(enumerate(sorted(receipts, key=lambda receipt: receipt.stage)))
    ordered = []
    while waiting:
        sorter = TopologicalSorter(
            {
                number: [n for n in waiting if n != number and _follows(receipt, waiting[n])]
                for number, receipt in waiting.items()
            }
        )
        with contextlib.suppress(CycleError):  # it still gives all that lies before the cycle
            sorter.prepare()
        while ready := sorted(sorter.get_ready()):
            ordered += [waiting.pop(number) for number in ready]
            sorter.done(*ready)
        if waiting:  # two runs outside DVC may each read what the other wrote
            ordered.append(waiting.pop(min(waiting)))
    return ordered


def _follows(later: Receipt, earlier: Receipt) -> bool:
    cited = earlier.stage in later.inputs.upstream
    return cited or not earlier.outputs.keys().isdisjoint(later.inputs.artifacts)
