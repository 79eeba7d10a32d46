"""`harness check-server`: find the export and its reference, ask the server, write the receipt."""

import contextlib
import os
from pathlib import Path
from typing import Any

from attrs import evolve, field, frozen

from harness.config.structuring import SEED, must
from harness.data.rows import COMPLETION
from harness.errors import CannotTell, GateFailed, UsageError
from harness.evaluation.metrics import score_head
from harness.evaluation.reference import read_reference
from harness.evaluation.report import write_predictions
from harness.evaluation.text_metrics import BUILT_IN, load_metrics
from harness.identity.files import digest_file
from harness.project.dvc_yaml import Declaration, Project
from harness.project.layout import REFERENCE
from harness.receipts.base_format import base_format_notes
from harness.receipts.codec import read_receipt
from harness.receipts.receipt import Receipt
from harness.receipts.serving import ExportCheck, ServerCheck
from harness.receipts.store import current_paths, find_cited, read_if_intact
from harness.recording.stage import Run, record
from harness.serving.check import Observed, check_prompts, check_server, draw_rows
from harness.serving.connecting import connect
from harness.serving.endpoint import KEY_VARIABLE, Endpoint
from harness.serving.openai import OpenAIServer
from harness.serving.scoring import answer_all, find_drops, find_flipped, read_questions, too_far


@frozen
class Config:
    seed: int = field(default=0, validator=SEED)
    full: bool = False
    explicit_thinking: bool = False
    timeout: float = field(
        default=60.0, validator=must(lambda x: 0 < x <= 86400, "above 0 and at most a day")
    )


@frozen
class _Exported:
    receipt: Receipt
    check: ExportCheck
    native: Receipt


def observe(url: str, model: str | None, export: str | None, name: str, config: Config) -> Run[Any]:
    """Writes receipts/NAME.json, whatever the server turns out to be."""
    project = Project.find()
    exported = _find_export(project, export)
    if (last := read_if_intact(project.receipt_path(name))) and not last.server_check:
        raise UsageError(f"receipts/{name}.json is not of a server: give another --name")
    reference = read_reference(_recorded_file(project, exported.native, REFERENCE))
    rows, deps = draw_rows(reference, config.seed), [REFERENCE]
    if config.full:
        deps.append(str(exported.check.questions))
        _recorded_file(project, exported.receipt, deps[-1])
        load_metrics(_metrics(exported))
    key = os.environ.get(KEY_VARIABLE)
    endpoint, seen = Endpoint(url, key, config.timeout), Observed()
    server, version, results = OpenAIServer(endpoint, model or ""), None, dict[str, Any]()
    with contextlib.closing(endpoint), seen.unless_withheld("the server"):
        server = connect(endpoint, model)
        seen = check_server(
            server, reference, rows, exported.check, explicit_thinking=config.explicit_thinking
        )
        with contextlib.suppress(CannotTell):  # a proxy may hide it, and nothing rests on it
            version = server.version()
        with seen.unless_withheld("the whole split"):
            results = _score_split(project, server, exported, seen) if config.full else {}
    predictions = results.pop("predictions", None)
    outs = (f"artifacts/{name}/predictions.jsonl",) * bool(predictions)
    # A server that was started with a model's path gives that as its name.
    named = endpoint.without_secrets(
        Path(server.model).name if server.model[:1] == "/" else server.model
    )
    check = ServerCheck(
        url=endpoint.url,
        model=named,
        server=server.kind,
        version=version,
        export=exported.receipt.stage,
        outcome=seen.outcome,
        rows=[row.id for row in rows],
        divergence=seen.divergence,
        base_divergence=seen.base_divergence,
        bound=seen.bound,
        visible_scale=seen.visible_scale,
        faults=seen.faults,
        doubts=seen.doubts,
        notes=[*base_format_notes(exported.native.scoring), *seen.notes],
        flipped=results.pop("flipped", None),
        drops=results.pop("drops", None),
    )
    command = ["harness", "check-server", endpoint.url, "--export", check.export]
    command += ["--model", named, "--seed", str(config.seed), *["--full"] * config.full]
    command += ["--explicit-thinking"] * config.explicit_thinking
    declared = Declaration(name, deps=tuple(deps), outs=outs)
    with (
        contextlib.suppress(GateFailed),
        record(project, declared, None, command, ["httpx"], config=config) as run,
    ):
        # Not among the deps, whose files would all have to be here, weights included.
        run.inputs = evolve(run.inputs, upstream={check.export: exported.receipt.id})
        run.report(adapter=exported.native.scoring.adapter, server_check=check.as_json(), **results)
        if predictions:
            write_predictions(project.root / outs[0], predictions)
            run.report(predictions=outs[0])
        if seen.outcome != "adapter":
            run.report(failures=[*seen.faults.values(), *seen.doubts])
            raise GateFailed(seen.outcome)
    return run


def _find_export(project: Project, name: str | None) -> _Exported:
    receipts = filter(None, map(read_if_intact, current_paths(project)))
    exports = {one.stage: one for one in receipts if one.export_check}
    if name is not None and name not in exports and project.receipt_path(name).is_file():
        read_receipt(project.receipt_path(name))  # it says what is wrong with a damaged one
    if not exports:
        raise UsageError("no export has a receipt here, and the bound comes from one: export first")
    if name is None and len(exports) == 1:
        (name,) = exports
    if name not in exports:
        raise UsageError(f"--export must name the one that is served: {', '.join(exports)}")
    receipt, check = exports[name], exports[name].export_check
    if not check or not check.questions:
        raise UsageError("this adapter is a classifier, and a server is checked by its next tokens")
    if receipt.verdict != "pass":
        raise UsageError(f"{name} failed its own check, so no server can be held to it")
    native = find_cited(project, "evaluate", receipt.inputs.upstream.get("evaluate", ""))
    if native is None:
        raise UsageError(f"{name} is of an earlier score than receipts/evaluate.json: export again")
    return _Exported(receipt, check, native)


def _recorded_file(project: Project, receipt: Receipt, name: str) -> Path:
    path = project.root / name
    if not path.is_file():
        raise CannotTell(f"{name} is absent: run `dvc pull {name}`, or copy it here")
    if digest_file(path) != receipt.outputs.get(name, {}).get("sha256"):
        raise UsageError(f"{name} is not the file that receipts/{receipt.stage}.json records")
    return path


def _metrics(exported: _Exported) -> list[str]:
    """The base install is for machines that should not run a project's own code."""
    return [x for x in exported.native.scoring.scores[COMPLETION].metrics or () if x in BUILT_IN]


def _score_split(
    project: Project, server: OpenAIServer, exported: _Exported, seen: Observed
) -> dict[str, Any]:
    questions = read_questions(project.root / str(exported.check.questions))
    if server.shows_tokens:
        check_prompts(seen, server, [(one.id, one.prompt) for one in questions])
    metrics, native = _metrics(exported), exported.native.scoring
    rows = answer_all(server, questions, exported.check.max_new_tokens or 0, metrics)
    score = score_head(rows, COMPLETION, metrics=metrics)
    drops = find_drops(native.scores[COMPLETION], score)
    for failure in too_far(drops, exported.check.max_drop):
        seen.faults.setdefault("score", failure)
    return {
        "rows": native.rows,
        "scores": {COMPLETION: score.as_json()},
        "predictions": rows,
        "flipped": find_flipped(rows, [one.native for one in questions], COMPLETION),
        "drops": drops,
    }
