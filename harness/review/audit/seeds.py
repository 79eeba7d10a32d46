"""Scores of runs that differ only in their seeds: one recipe, with its mean and spread."""

import functools
import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from attrs import frozen

from harness.identity.canonical import digest_parsed, same_value
from harness.project.params import flatten
from harness.receipts.external_inputs import BASE, identity_of
from harness.receipts.frozen import is_repeatable
from harness.receipts.graph import LookUp, ancestors
from harness.receipts.receipt import Receipt
from harness.review import scores
from harness.review.audit.run_details import is_gate
from harness.review.audit.trace import SeedGroup, Spread

_SEED_KEY = re.compile(r"(^|[.:_])seed$")
_SEED_ARGUMENT = re.compile(r"(?<![\w-])(-{0,2}(?:\w+[_.-])?seed)[ =](\d+)")


@frozen(slots=False)
class _Step:
    """One receipt, with its seeds taken out."""

    receipt: Receipt
    seeds: dict[str, Any]
    settings: dict[str, Any]

    @functools.cached_property
    def recipe(self) -> str:
        stage, inputs = self.receipt.stage, self.receipt.inputs
        command = _SEED_ARGUMENT.sub(r"\1", " ".join(inputs.command))
        return digest_parsed([stage, inputs.sources, inputs.runtime, command, self.settings])


@frozen(slots=False)
class _Trial:
    """A scored run and all its steps, as one."""

    run: Receipt
    chain: list[Receipt]
    steps: list[_Step]
    seeds: dict[str, Any]

    @functools.cached_property
    def recipe(self) -> str:
        made = {digests["sha256"] for receipt in self.chain for digests in receipt.outputs.values()}
        given = {
            (name, identity_of(digests))
            for step in self.steps
            for name, digests in step.receipt.inputs.artifacts.items()
            if digests.get("sha256") not in made
        }
        recipes = sorted(step.recipe for step in self.steps)
        parts = [recipes, sorted(map(list, given)), sorted(self.seeds)]
        return digest_parsed([self.run.stage, self.run.scoring.rows, *parts])

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The run's own come last: an earlier stage may have only a selection of a section."""
        return {key: value for step in reversed(self.steps) for key, value in step.settings.items()}

    @functools.cached_property
    def figures(self) -> dict[str, float]:
        return _figures(self.run)


def group_by_seed(runs: Iterable[Receipt], known: LookUp) -> list[SeedGroup]:
    """`runs` come newest first. Each set of seeds counts once, or reruns would hide the spread."""
    step = functools.cache(lambda cited: (receipt := known(cited)) and _step(receipt))
    seeded = [
        (digest_parsed(trial.seeds), trial)
        for run in runs
        if (chain := _chain(run, known)) and (trial := _trial(run, chain, step))
    ]
    if len({seeds for seeds, _ in seeded}) < 2:  # as in most histories, which so need no recipes
        return []
    recipes: dict[str, dict[str, _Trial]] = {}
    for seeds, trial in seeded:
        recipes.setdefault(trial.recipe, {}).setdefault(seeds, trial)
    groups = [list(trials.values()) for trials in recipes.values() if len(trials) > 1]
    samples = [next(iter(trials.values())) for trials in recipes.values()] if groups else []
    swept = _varying([trial.settings for trial in samples])
    return [_group(trials, swept) for trials in groups]


def _chain(run: Receipt, known: LookUp) -> list[Receipt]:
    """Empty if a receipt is lost, failed or resumed elsewhere: such a run is one of a kind."""
    found = [run, *ancestors(run, known)]
    sound = [one for one in found if one and one.verdict == "pass" and is_repeatable(one)]
    return sound if len(sound) == len(found) else []


def _step(receipt: Receipt) -> _Step:
    inputs = receipt.inputs
    settings = flatten(inputs.params) | flatten(inputs.config)
    named = [key for key in settings if "seed" in key and _SEED_KEY.search(key)]
    seeds = {key: settings.pop(key) for key in named}
    arguments = _SEED_ARGUMENT.findall(" ".join(inputs.command))
    seeds |= {f"{receipt.stage} {flag}": int(number) for flag, number in arguments}
    return _Step(receipt, seeds, settings)


def _trial(run: Receipt, chain: list[Receipt], step: Callable[[str], Any]) -> _Trial | None:
    # A gate changes no number, so neither its seed nor its settings make another trial.
    steps: list[_Step] = [step(one.id) for one in chain if one is run or not is_gate(one)]
    seeds = {key: value for one in steps for key, value in one.seeds.items()}
    if any(BASE in receipt.inputs.artifacts for receipt in chain):
        seeds.pop("model.seed", None)  # beside a pretrained base, it seeds only the proxy model
    return _Trial(run, chain, steps, seeds) if seeds else None


def _figures(run: Receipt) -> dict[str, float]:
    figures = dict(scores.figures(run))
    for prefix, split in scores.splits(run).items():
        for head, score in split.heads.items():
            figures |= scores.headlines(score, f"{prefix}{head}.")
    return {k: v for k, v in figures.items() if type(v) in (int, float) and math.isfinite(v)}


def _varying(values: list[Mapping[str, Any]]) -> list[str]:
    keys = sorted({key for one in values for key in one})
    return [k for k in keys if not all(same_value(v.get(k), values[0].get(k)) for v in values)]


def _group(trials: list[_Trial], swept: list[str]) -> SeedGroup:
    first, seeds = trials[0], _varying([trial.seeds for trial in trials])
    trials = sorted(trials, key=lambda t: [str(t.seeds[key]).zfill(20) for key in seeds])
    shared = [name for name in first.figures if all(name in trial.figures for trial in trials)]
    return SeedGroup(
        stage=first.run.stage,
        runs=[trial.run.id for trial in trials],
        seeds={key: [trial.seeds[key] for trial in trials] for key in seeds},
        params={key: first.settings[key] for key in swept if key in first.settings},
        figures={name: _spread([trial.figures[name] for trial in trials]) for name in shared},
    )


def _spread(values: list[float]) -> Spread:
    return Spread(statistics.fmean(values), statistics.stdev(values), min(values), max(values))
