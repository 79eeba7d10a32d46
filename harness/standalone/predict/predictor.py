"""An adapter that is loaded once, and then asked."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.config.structuring import structure
from harness.data.reading import filled_cell
from harness.errors import UsageError
from harness.evaluation.adapted import Loaded, load_adapted
from harness.evaluation.config import Evaluate
from harness.evaluation.loading import refusing_wide_bases
from harness.evaluation.scorers.interface import Predicted
from harness.kernels.launch.launches import planned
from harness.kernels.launch.plan import read_plan
from harness.kernels.usage import Usage
from harness.standalone.predict.global_state import deterministic, settings_kept
from harness.standalone.predict.setup import Request, Setup, set_up
from harness.standalone.recorded import gate_others_base
from harness.tasks.classify import LabelledText
from harness.tasks.shapes import make_prompt

logger = logging.getLogger(__name__)

Text = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""A string, a list of messages, or `{"messages": ..., "tools": ...}`."""


class Predictor:
    """What `harness.load` gives."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        with deterministic(setup.config.runtime), refusing_wide_bases():
            gate_others_base(setup.job)
            self._loaded = load_adapted(setup.job)

    def predict(
        self,
        texts: Iterable[Text],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        max_new_tokens: int | None = None,
        thinking: bool | None = None,
    ) -> list[dict[str, Any]]:
        """For each text, `predicted` by head, with `probabilities` or with `cut_off`."""
        if isinstance(texts, str | bytes | Mapping):
            raise UsageError("predict takes a list of texts: put this one in a list")
        setup, loaded = self._setup, self._loaded
        if max_new_tokens is not None:
            if not setup.data.has_completions:
                raise UsageError("this adapter classifies, so max_new_tokens has no use")
            structure({"max_new_tokens": max_new_tokens}, Evaluate)
            settings = evolve(loaded.adapted.settings, max_new_tokens=max_new_tokens)
            loaded = evolve(loaded, adapted=evolve(loaded.adapted, settings=settings))
        if not (examples := make_examples(setup, texts, tools)):
            return []
        with deterministic(setup.config.runtime):
            found, _ = infer(setup, loaded, examples, thinking)
        if found.truncated:
            logger.warning(f"{found.truncated:,} texts were cut to the adapter's data.max_tokens")
        return [{key: value for key, value in row.items() if key != "id"} for row in found.rows]


def load(
    adapter: str | PathLike[str],
    base: str | PathLike[str] | None = None,
    *,
    revision: str | None = None,
    device: str | None = None,
    classes: Sequence[str] = (),
    chat: bool | None = None,
    chat_template: str | PathLike[str] | None = None,
    base_name: str | None = None,
    round_base: bool = False,
    family: str = "auto",
    base_format: str | None = None,
) -> Predictor:
    """Load an adapter on its base, as `harness predict` does with the flags of these names."""
    if isinstance(classes, str):
        raise UsageError("classes is a list of names")
    request = Request(
        adapter=Path(adapter),
        base=base if base is None or isinstance(base, str) else Path(base),
        revision=revision,
        chat_template=None if chat_template is None else Path(chat_template),
        chat=chat,
        classes=tuple(classes),
        base_name=base_name,
        round_base=round_base,
        family=family,
        runtime={"device": device},
        evaluate={"base_format": base_format},
    )
    with settings_kept():
        return Predictor(set_up(request))


def infer(
    setup: Setup, loaded: Loaded, examples: Sequence[Any], thinking: bool | None
) -> tuple[Predicted, Usage]:
    note = loaded.adapted.installed.note
    if thinking is not None:
        if not loaded.scorer.format.chat_template:
            raise UsageError("thinking is a setting of chat templates, and this adapter uses none")
        note = evolve(note, thinking="on" if thinking else "off")
    with planned(read_plan(setup.plan, setup.job.device)), loaded.bound() as usage:
        return loaded.scorer.infer(loaded.adapted, examples, note), usage


def make_examples(setup: Setup, texts: Iterable[Text], tools: Sequence[Any] = ()) -> list[Any]:
    make = _to_answer if setup.data.has_completions else _to_classify
    return [make(str(number), text, tools) for number, text in enumerate(texts, start=1)]


def _to_answer(name: str, text: Any, tools: Sequence[Any]) -> Any:
    cells = text if isinstance(text, Mapping) and "messages" in text else None
    if cells:
        text, tools = cells["messages"], cells.get("tools") or tools
    if not isinstance(text, str | list | tuple):
        raise UsageError(
            f"text {name} is {text!r:.60}: each must be a string, a list of messages, "
            "or a dict with messages and tools"
        )
    return make_prompt(name, text, tools, cells)


def _to_classify(name: str, text: Any, tools: Sequence[Any]) -> LabelledText:
    if tools or not isinstance(text, str):
        raise UsageError(f"text {name} is {text!r:.60}: a classifier takes strings, and no tools")
    try:
        return LabelledText(name, filled_cell({"text": text}, "text"), {})
    except ValueError as error:
        raise UsageError(f"text {name}: {error}") from error
