"""Export the scored adapter, and score the export: as the optional stage, or for the command."""

import contextlib
import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cattrs
from attrs import evolve, fields_dict, frozen

from harness.adapters.folder import read_adapter
from harness.config import TINY, Data, Model, Runtime
from harness.config.structuring import UPGRADE, structure, unstructure
from harness.errors import GateFailed, UsageError
from harness.evaluation.config import Evaluate
from harness.evaluation.reference import read_reference
from harness.evaluation.report import encode_predictions, write_predictions
from harness.evaluation.text_metrics import project_sources
from harness.export import exporting
from harness.export.config import Export
from harness.export.folder import move_into_place, require_replaceable
from harness.export.source import Source, refuse
from harness.identity.files import write_atomically
from harness.identity.packages import MODEL_PACKAGES, QLORA_PACKAGES
from harness.kernels.packages import hide_fla
from harness.models.determinism import set_determinism
from harness.models.quantization import is_stored_in_nf4
from harness.pipeline import inputs
from harness.probe.params import read_params
from harness.project.dvc_yaml import Declaration, Project, is_outside, is_within
from harness.project.layout import EXPORT_DEPS, PREDICTIONS, REFERENCE, TOKENIZER
from harness.receipts import external_inputs
from harness.receipts.base_format import base_format_notes
from harness.receipts.frozen import TINY_MODEL
from harness.receipts.store import read_if_intact
from harness.recording.stage import Run, record, stage

logger = logging.getLogger("harness.pipeline.export")  # as a stage, it is `__main__`

_PACKAGES = (*MODEL_PACKAGES, *QLORA_PACKAGES, "gguf")


@frozen
class Config:
    runtime: Runtime
    data: Data
    model: Model
    evaluate: Evaluate
    export: Export


def main() -> None:
    with contextlib.ExitStack() as drafts:
        job = _Job("export", Path("artifacts/export/model").absolute(), drafts)
        with stage(Config, packages=_PACKAGES, **job.hooks) as run:
            job.finish(run)
    logger.info("the export holds its score: see `harness audit artifacts/export/model`")


def export_to(folder: Path, name: str | None, given: Mapping[str, Any]) -> Run[Config]:
    """`given` replaces values of the `export` section. A failed export has a receipt too."""
    project, folder = Project.find(), folder.resolve()
    if "evaluate" not in project.stages:
        raise UsageError("export takes a project's scored adapter: run it where `dvc repro` ran")
    params = unstructure(read_params(project))
    if "format" in given:  # the params' quantization is for the params' format
        params["export"]["quantize"] = None
    params["export"] |= given
    config = structure({key: params[key] for key in fields_dict(Config)}, Config)
    name = name or "-".join(filter(None, ("export", config.export.format, config.export.quantize)))
    if (last := read_if_intact(project.receipt_path(name))) and not last.export_check:
        raise UsageError(f"receipts/{name}.json is not of an export: give another --name")
    inside, rows = project.relative(folder), f"artifacts/{name}"
    taken = [rows, "receipts", *(out for one in project.stages.values() for out in one.outs)]
    if is_within(inside, taken) or any(is_within(one, [inside]) for one in taken):
        raise UsageError(
            f"{inside} overlaps the receipts or a stage's outputs: name another folder"
        )
    outs = [f"{rows}/predictions.jsonl", f"{rows}/questions.jsonl"]
    deps = [*EXPORT_DEPS, *[TINY_MODEL, TOKENIZER] * (config.model.base == TINY)]
    declared = Declaration(name, deps=tuple(deps), outs=(*outs, *[inside][is_outside(inside) :]))
    command = ["harness", *sys.argv[1:]]
    sys.path.insert(0, str(project.root))  # for a metric of the user's, as under DVC
    with contextlib.chdir(project.root), contextlib.ExitStack() as drafts:
        job = _Job(name, folder, drafts)
        with (
            contextlib.suppress(GateFailed),
            record(project, declared, None, command, _PACKAGES, config=config, **job.hooks) as run,
        ):
            job.finish(run)
    return run


class _Job:
    """All the work is on a draft, before the last receipt is removed, so an error loses nothing."""

    def __init__(self, name: str, folder: Path, drafts: contextlib.ExitStack) -> None:
        self._rows, self._folder, self._drafts = f"artifacts/{name}", folder, drafts
        self.hooks: dict[str, Any] = {
            "accept": self._draft,
            "outside": _named_inputs,
            "sources": lambda config: project_sources(config.evaluate.metrics, Project.find()),
        }

    def _draft(self, run: Run[Config]) -> None:
        config = run.config
        set_determinism(config.runtime, seed=0)
        hide_fla()
        require_replaceable(self._folder)
        _require_same_base(run)
        exporting.consumer_versions(config.export)  # one that is missing is told before the work
        adapter = read_adapter(run.input("artifacts/train/adapter"))
        if not adapter.note.format:
            raise UsageError("this adapter does not record the format of its rows: train it again")
        place = inputs.tokenizer_place(run)
        source = Source(
            inputs.base_folder(run), config.model, adapter, inputs.row_format(run), place
        )
        written = exporting.written(source, config.export, self._folder)
        self._files = self._drafts.enter_context(written)
        self._done = exporting.score_export(
            source, config.export, self._files, _native(run), config.runtime
        )

    def finish(self, run: Run[Config]) -> None:
        done, scored = self._done, run.upstream["evaluate"].scoring
        (head,) = scored.scores
        if not done.failures:
            move_into_place(self._files, self._folder)
        self._drafts.close()
        predictions, questions = (f"{self._rows}/{x}.jsonl" for x in ("predictions", "questions"))
        write_predictions(run.output(predictions), done.predictions)
        write_atomically(
            run.output(questions), encode_predictions(cattrs.unstructure(done.questions))
        )
        run.report(
            adapter=scored.adapter,
            base=scored.base,
            rows=scored.rows,
            scores={head: done.score.as_json()},
            predictions=predictions,
            export_check=evolve(
                done.check,
                questions=questions if done.questions else None,
                notes=[*base_format_notes(scored), *done.check.notes],
            ).as_json(),
        )
        if done.failures:
            run.report(failures=done.failures)
            raise GateFailed(f"the export is not what was scored: {'; '.join(done.failures)}")


def _require_same_base(run: Run[Config]) -> None:
    """An export is held to the score of `evaluate`, which must be of the base that it runs on."""
    if is_stored_in_nf4(inputs.base_folder(run)):
        form = run.config.export.format
        if not run.config.data.has_completions:
            refuse(form, "its base is stored in NF4, and transformers may quantise a head on that")
        if form != "peft":
            refuse(form, "its base is stored in NF4: export peft")
    elif "nf4" in run.upstream["evaluate"].scoring.base:
        raise UsageError(
            "an export runs on the base in BF16, and evaluate scored the one in NF4: "
            "set evaluate.base_format: bf16, and run `dvc repro`"
        )


def _native(run: Run[Config]) -> exporting.Native:
    ((head, score),) = run.upstream["evaluate"].scoring.scores.items()
    return exporting.Native(
        examples=inputs.read_split(run, "test"),
        predictions=list(map(json.loads, run.input(PREDICTIONS).read_bytes().splitlines())),
        head=head,
        score=score,
        reference=read_reference(run.input(REFERENCE)),
        settings=run.config.evaluate,
    )


def _named_inputs(config: Config) -> external_inputs.PathsByRole:
    if not Path(REFERENCE).exists() and REFERENCE not in Project.find().stages["evaluate"].outs:
        raise UsageError(f"evaluate keeps no reference here yet{UPGRADE}, and then `dvc repro`")
    template = external_inputs.chat_template_file(config.data)
    return external_inputs.base_folder(config.model) | template


if __name__ == "__main__":
    main()
