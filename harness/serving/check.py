"""Is this server the model that was scored? Its weights, tokenizer, template and stop token."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from attrs import define, field

from harness.evaluation.reference import Prompt, Reference, ReferenceRow
from harness.receipts.serving import ExportCheck
from harness.serving.divergence import DRAWN, Answers, ask, divergence, root_mean_square
from harness.serving.model import NotGiven, prompt_fault
from harness.serving.openai import OpenAIServer

_MOST_UNLISTED = 0.1
_MUST_SEE = 0.5
"""A check that would pass the adapter at this scale passes nothing."""
_TOKENS_WRITTEN = 16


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
        except NotGiven as error:
            self.doubts.append(f"{what} could not be checked: {error}")


def draw_rows(reference: Reference, seed: int) -> list[ReferenceRow]:
    # `random` is the one method whose values every Python version shares.
    draw = random.Random(seed)
    return sorted(reference.rows, key=lambda _: draw.random())[:DRAWN]


def check_server(
    server: OpenAIServer, reference: Reference, rows: Sequence[ReferenceRow], export: ExportCheck
) -> Observed:
    seen, asked = Observed(), [(row.id, row.prompt) for row in rows if row.prompt]
    if server.shows_tokens:
        with seen.unless_withheld("the weights"):
            _judge_weights(seen, reference, rows, ask(server, rows), export, first=False)
        with seen.unless_withheld("the tokenizer and template"):
            check_prompts(seen, server, asked)
    else:
        _check_without_tokens(seen, server, reference, rows, export)
    if not seen.faults:
        with seen.unless_withheld("the stop token"):
            _check_stops(seen, server, reference, rows, asked[0][1])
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
            cause, how = fault
            seen.faults.setdefault(cause, f"its {cause} gives row {name} {how}")
            return
    _, prompt = prompts[0]
    if prompt.messages and server.chat_tokens(prompt, as_default=True) != prompt.tokens:
        setting = f'"enable_thinking": {str(prompt.thinking).lower()}'
        note = f"its default differs from training: clients must send {setting}"
        seen.notes = [f"{note} in chat_template_kwargs"]


def _check_without_tokens(
    seen: Observed,
    server: OpenAIServer,
    reference: Reference,
    rows: Sequence[ReferenceRow],
    export: ExportCheck,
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
            (prompt, *server.first_tokens(prompt)) for _, prompt in (whole[r.id] for r in rows)
        ]
        answers = [[listed] for _, listed, _ in asked]
        if not seen.bound:
            _judge_weights(seen, reference, rows, answers, export, first=True)
        found = divergence(rows, answers)
        is_other = any(count not in (None, len(prompt.tokens)) for prompt, _, count in asked)
        if is_other or (found.nats > export.first_token_bound and not seen.faults):
            seen.faults["template"] = "its chat template or its tokenizer gives other tokens"
        elif found.unlisted > _MOST_UNLISTED and not seen.faults:
            raise NotGiven("its lists are too short")


def _check_stops(
    seen: Observed,
    server: OpenAIServer,
    reference: Reference,
    rows: Sequence[ReferenceRow],
    prompt: Prompt,
) -> None:
    endings = {row.tokens[-1] for row in reference.rows}.intersection(reference.stops)
    for token in sorted(endings or reference.stops):
        if server.stops_at(token, prompt):
            continue
        if not server.shows_tokens:
            raise NotGiven(f"it goes on after the token {token}, or it ignores logit_bias")
        seen.faults["stop-token"] = f"it goes on after the token {token}, which ends an answer"
        return
    starts = [row.tokens[: row.places[0].context] for row in rows if server.shows_tokens]
    for written in server.generate(starts, _TOKENS_WRITTEN):
        if written.stopped and written.last not in reference.stops:
            seen.faults["stop-token"] = f"it stops at the token {written.last}, inside an answer"
            return
