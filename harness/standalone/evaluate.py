"""A score with a receipt, outside any pipeline, for an adapter that was trained anywhere."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attrs import evolve, field, frozen

from harness.adapters.folder import require_adapter_files
from harness.config import GENERIC, Data, Family, Runtime
from harness.errors import UsageError
from harness.evaluation.config import Evaluate
from harness.evaluation.report import write_metrics, write_predictions
from harness.evaluation.scorers.interface import Job
from harness.evaluation.scoring import score_adapter
from harness.evaluation.source import find_base, find_tokenizer
from harness.evaluation.text_metrics import BUILT_IN, project_sources
from harness.identity.adapter import Note, read_note
from harness.identity.base import require_base_files
from harness.identity.runtime import require_device
from harness.project.dvc_yaml import Project
from harness.recording.stage import Run
from harness.standalone.recorded import gate_fused_delta, gate_others_base, origin_of, recorded
from harness.standalone.rows import CLASSES, Columns, generates, read_to_generate
from harness.tasks.classify import read_labelled
from harness.tasks.generate import noted_data, wrote_note


@frozen
class Config:
    runtime: Runtime
    evaluate: Evaluate
    text: str = "text"
    labels: tuple[str, ...] = ()
    classes: tuple[str, ...] = field(default=(), validator=CLASSES)
    base_name: str | None = None
    round_base: bool = False
    generate: bool = False
    columns: Columns = field(factory=Columns)
    chat: bool | None = None
    family: Family = "auto"


@frozen
class Paths:
    base: str | Path
    adapter: Path
    data: Path
    tokenizer: Path | None = None
    revision: str | None = None
    chat_template: Path | None = None


def evaluate_adapter(name: str, paths: Paths, config: Config) -> Run[Config]:
    """Writes receipts/NAME.json and artifacts/NAME/."""
    require_device(config.runtime.device)
    require_adapter_files(paths.adapter)
    note, project = read_note(paths.adapter), Project.find()
    usual = _shape_to_generate(note, paths, config)
    code = _metric_sources(config.evaluate.metrics, project)
    base = find_base(paths.base, paths.revision, paths.adapter)
    require_base_files(base.folder)
    tokenizer = find_tokenizer(base.folder, paths.adapter, paths.tokenizer)
    named = {"tokenizer": paths.tokenizer, "chat-template": paths.chat_template}
    outside = base.as_input | {"adapter": paths.adapter, "data": paths.data}
    outside |= {role: path for role, path in named.items() if path}
    outs = [f"artifacts/{name}/{file}" for file in ("predictions.jsonl", "metrics.json")]
    predictions, metrics = outs
    deps = [paths.adapter, paths.data, *code, *filter(None, [paths.chat_template])]
    with recorded(project, name, config, outside, deps, outs) as (run, team):
        examples = _read(paths.data, note, usual, config)
        gate_fused_delta(run)
        job = Job(
            base.folder,
            paths.adapter,
            tokenizer,
            examples,
            config.evaluate,
            config.runtime.device,
            task=usual.task if usual else Data().task,
            classes=config.classes,
            base_name=config.base_name,
            round_base=config.round_base,
            generic=config.family == GENERIC,
            source=base,
            chat_template=paths.chat_template,
            chat=config.chat,
            data=usual and config.columns.over(usual),
        )
        gate_others_base(job)
        scored = score_adapter(job, run)
        results = evolve(
            scored.results,
            origin=origin_of(project, str(scored.results.adapter), paths.adapter),
            predictions=predictions,
            base_source=base.describe(),
        )
        run.report(**results.as_json())
        if team.leads:
            write_predictions(project.root / predictions, scored.predictions)
            write_metrics(project.root / metrics, scored.results)
    return run


def _shape_to_generate(note: Note, paths: Paths, config: Config) -> Data | None:
    """None if the adapter is to classify."""
    settings = config.evaluate
    flags = (config.columns.given, paths.chat_template, settings.metrics, settings.max_new_tokens)
    is_asked = config.generate or config.chat is not None or any(flags)
    if not generates(note, asked=is_asked, classes=bool(config.labels or config.classes)):
        return None
    usual = noted_data(note, chat=config.chat is not False)
    if wrote_note(note) and config.columns.format == "text" != usual.shape:
        raise UsageError("this adapter was trained on answers, so it cannot score plain text")
    return usual


def _read(path: Path, note: Note, usual: Data | None, config: Config) -> Sequence[Any]:
    if usual:
        flags = "--prompt and --completion, --messages, or --format text and --text"
        return read_to_generate(path, usual, config.columns, flags, labelled=True)
    labels = config.labels or tuple(note.labels) or ("label",)
    flags = "--text and --label" + ", or for a model that answers pass --generate" * (
        not note.labels
    )
    return read_labelled(path, config.text, labels, named_by=flags)


def _metric_sources(names: Sequence[str], project: Project) -> list[Path]:
    """A user's module is looked for in the working directory, as the pipeline's stages do."""
    if set(names) - BUILT_IN.keys():
        sys.path.insert(0, str(Path.cwd()))
    return [project.root / name for name in project_sources(names, project)]
