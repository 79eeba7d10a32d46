"""Is this server the model that was scored? Its weights, tokenizer, template and stop token."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from attrs import define, field

from harness.errors import CannotTell
from harness.evaluation.reference import Prompt, Reference, ReferenceRow
from harness.receipts.serving import ExportCheck
from harness.serving.divergence import DRAWN, Answers, ask, divergence, root_mean_square
from harness.serving.model import NotGiven, prompt_fault
from harness.serving.openai import OpenAIServer
from harness.serving.stops import stop_fault

_MOST_UNLISTED = 0.1
_MUST_SEE = 0.5
"""A check that would pass the adapter at this scale passes nothing."""


@define
class Observed:
    faults: dict[str, str] = field(factory=dict)
    """By cause. That of the weights comes first."""
    doubts: list[str] = field(factory=list)
    """What the server gave too little to tell."""
    notes: list[str] = field(factory=list)
    divergence: float | None = None
    base_divergence: float | None = None
    bound: float | None = None
    visible_scale: float | None = None

    @property
    def outcome(self) -> str:
        return next(iter(self.faults), "unknown" if self.doubts else "adapter")

    @contextmanager
    def unless_withheld(self, what: str) -> Iterator[None]:
        try:
            yield
        except CannotTell as error:
            self.doubts.append(f"{what} could not be checked: {error}")


def draw_rows(reference: Reference, seed: int) -> list[ReferenceRow]:
    # `random` is the one method whose values every Python version shares.
    draw = random.Random(seed)
    return sorted(reference.rows, key=lambda _: draw.random())[:DRAWN]


def check_server(
    server: OpenAIServer,
    reference: Reference,
    rows: Sequence[ReferenceRow],
    export: ExportCheck,
    *,
    explicit_thinking: bool = False,
) -> Observed:
    seen, asked = Observed(), [(row.id, row.prompt) for row in rows if row.prompt]
    is_mixed = len({row.prompt.thinking for row in reference.rows if row.prompt}) > 1
    if explicit_thinking or is_mixed:
        seen.notes.append("its clients must send enable_thinking in chat_template_kwargs")
    as_default = not (explicit_thinking or is_mixed)
    if server.shows_tokens:
        with seen.unless_withheld("the weights"):
            _judge_weights(seen, reference, rows, ask(server, rows), export, first=False)
        with seen.unless_withheld("the tokenizer and template"):
            check_prompts(seen, server, asked)
            if as_default and not seen.faults:
                _check_default(seen, server, asked[0][1])
    else:
        with seen.unless_withheld("the model"):
            _check_without_tokens(seen, server, reference, rows, export, as_default)
    if not seen.faults:
        with seen.unless_withheld("the stop token"):
            if fault := stop_fault(server, reference, asked[0][1], seen.notes):
                seen.faults["stop-token"] = fault
    return seen


def _judge_weights(
    seen: Observed,
    reference: Reference,
    rows: Sequence[ReferenceRow],
    answers: Answers,
    export: ExportCheck,
    *,
    first: bool,
) -> None:
    """With `first`, the answers are of each row's first place alone."""
    found, from_base = divergence(rows, answers), divergence(rows, answers, base=True)
    bound = seen.bound = export.first_token_bound if first else export.bound
    seen.divergence, seen.base_divergence = found.nats, from_base.nats
    places = [place for row in rows for place in row.places[: 1 if first else None]]
    # The export's own error could hide as much of a difference as it is large.
    visible = (
        scale
        for index, scale in enumerate(reference.scales)
        if root_mean_square([place.scaled[index] for place in places]) > bound + export.divergence
    )
    seen.visible_scale = next(visible, None)
    if found.nats > bound:
        if from_base.nats <= bound and from_base.unlisted <= _MOST_UNLISTED:
            seen.faults["base"] = "it is the base alone: none of the adapter is applied"
        else:
            seen.faults["other-model"] = (
                "it is another model, or this adapter in part or at another scale, or quantized "
                "further than the export was" + ", or behind another chat template" * first
            )
    elif found.unlisted > _MOST_UNLISTED:
        seen.doubts.append(f"its lists leave out {found.unlisted:.0%} of the tokens to compare")
    elif (seen.visible_scale or 0) < _MUST_SEE:
        seen.doubts.append(
            f"the adapter at scale {_MUST_SEE} could pass too: it moves these rows too little "
            "for an export that is this far from the reference"
        )


def check_prompts(
    seen: Observed, server: OpenAIServer, prompts: Sequence[tuple[str, Prompt]]
) -> None:
    for name, prompt in prompts:
        if fault := prompt_fault(server, prompt):
            how = f"its {fault.cause} gives row {name} {fault.describe()}"
            seen.faults.setdefault(fault.cause, how)
            return


def _check_default(seen: Observed, server: OpenAIServer, prompt: Prompt) -> None:
    if prompt.messages and server.chat_tokens(prompt, as_default=True) != prompt.tokens:
        seen.faults["template"] = (
            f"training had thinking {'on' if prompt.thinking else 'off'}, and by default it does "
            "not: start it as the export's README says, or pass --explicit-thinking"
        )


def _check_without_tokens(
    seen: Observed,
    server: OpenAIServer,
    reference: Reference,
    rows: Sequence[ReferenceRow],
    export: ExportCheck,
    as_default: bool,
) -> None:
    """The answer's first token, asked for as a client would, shows the template and tokenizer."""
    try:
        _judge_weights(seen, reference, rows, ask(server, rows), export, first=False)
    except NotGiven as error:
        seen.notes.append(f"only each answer's first token was compared, as {error}")
    with seen.unless_withheld("the tokenizer and template" if seen.bound else "the model"):
        whole = {
            row.id: (row, row.prompt)
            for row in reference.rows
            if row.prompt and row.prompt.tokens == row.tokens[: row.places[0].context]
        }
        if not all(row.id in whole for row in rows):
            raise NotGiven("the server shows no tokens, and some rows were cut or have no prompt")
        asked = [
            (prompt, *server.first_tokens(prompt, as_default=as_default))
            for _, prompt in (whole[r.id] for r in rows)
        ]
        answers = [[listed] for _, listed, _ in asked]
        if not seen.bound:
            _judge_weights(seen, reference, rows, answers, export, first=True)
        found = divergence(rows, answers)
        is_other = any(count not in (None, len(prompt.tokens)) for prompt, _, count in asked)
        if is_other or (found.nats > export.first_token_bound and not seen.faults):
            seen.faults["template"] = (
                "its chat template, its default for thinking or its tokenizer differs"
            )
        elif found.unlisted > _MOST_UNLISTED and not seen.faults:
            raise NotGiven("its lists are too short")
