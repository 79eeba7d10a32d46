"""Our bit-exact training step against the peer: `python -m benchmarks.gpu_step [PLAN]`."""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import gpu_contenders as contenders
from benchmarks.delta_timing import print_header, print_row, ratio
from benchmarks.gpu_contenders import Ours, Peer

STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("plan", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", choices=contenders.MODELS, action="append")
    parser.add_argument("--rows", choices=contenders.LENGTHS, action="append")
    given = parser.parse_args()
    plan, rounds = given.plan, given.rounds
    entrants = {
        "peer": Peer(),
        "autocast": Peer(autocast=True),
        "ours": Ours(plan),
        "again": Ours(plan),
        "autotuned": Ours(autotuned=True),
        "rule": Ours(),
    }
    print(f"{'with ' + plan.name if plan else 'with no plan'}, {rounds} rounds of {STEPS} steps")
    print_header(
        *("model", "rows", "ms: peer / with autocast / ours", "peer ÷ ours", "autocast ÷ ours"),
        *("peak GiB: peer / with autocast / ours", "ours ÷ autotuned", "fixed rule ÷ autotuned"),
        "last loss: peer / ours",
    )
    with contenders.processes(entrants, lambda _: {}) as pools:
        for case in product(given.model or contenders.MODELS, given.rows or contenders.LENGTHS):
            _race(pools, *case, rounds)
    print("\nIn each case, our weights had the same bits in two processes.")


def _race(pools: Mapping[str, Any], model: str, lengths: str, count: int) -> None:
    def in_turn(function: Any, *arguments: Any) -> dict[str, Any]:
        """One at a time: they share the GPU, and an autotuner times it too."""
        return {name: pool.submit(function, *arguments).result() for name, pool in pools.items()}

    in_turn(contenders.release)
    in_turn(contenders.first_step, model, lengths)
    rounds = [in_turn(contenders.seconds_a_step, STEPS) for _ in range(count)]
    times = {name: [taken[name] for taken in rounds] for name in pools}
    ends, shown = in_turn(contenders.outcome), ("peer", "autocast", "ours")
    print_row(
        *(model, lengths),
        " / ".join(f"{1000 * statistics.median(times[name]):.1f}" for name in shown),
        *(ratio(times, "peer", "ours"), ratio(times, "autocast", "ours")),
        " / ".join(f"{ends[name]['peak'] / 2**30:.1f}" for name in shown),
        *(ratio(times, "ours", "autotuned"), ratio(times, "rule", "autotuned")),
        " / ".join(f"{ends[name]['loss']:.3f}" for name in ("peer", "ours")),
    )
    if not math.isfinite(ends["ours"]["loss"]):
        sys.exit(f"{model}, {lengths}: our loss is not finite")
    if ends["ours"]["bits"] != ends["again"]["bits"]:
        sys.exit(f"{model}, {lengths}: our weights differ between two processes")


if __name__ == "__main__":
    main()
