"""A receipt for a run of lm-eval, outside any pipeline."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from attrs import asdict, evolve, field, frozen, validators

from harness.adapters.folder import require_adapter_files
from harness.config import Arithmetic, Runtime
from harness.errors import UsageError
from harness.evaluation.source import find_base
from harness.identity.canonical import digest_value, jsonable
from harness.identity.files import write_atomically
from harness.identity.packages import KERNEL_PACKAGES, MODEL_PACKAGES
from harness.identity.runtime import require_device
from harness.integrations.lm_eval_model import AdaptedLM
from harness.integrations.lm_eval_tasks import answers, find_tasks, identify_tasks, plain, run_tasks
from harness.models.determinism import set_determinism
from harness.project.dvc_yaml import Declaration, Project, is_outside
from harness.receipts.store import find_maker
from harness.recording.finish import report_metrics
from harness.recording.stage import Run, record

_PACKAGES = (*MODEL_PACKAGES, *KERNEL_PACKAGES, "lm_eval", "datasets")


def _at_least(least: int) -> Any:
    return validators.optional(validators.ge(least))


@frozen
class Loading:
    """`AdaptedLM`'s options."""

    batch_size: int = field(validator=_at_least(1))
    max_length: int | None = field(validator=_at_least(2))
    arithmetic: Arithmetic
    base_name: str | None
    round_base: bool
    thinking: bool | None = None


@frozen
class Prompting:
    """`simple_evaluate`'s options."""

    num_fewshot: int | None = field(validator=_at_least(0))
    limit: int | None = field(validator=_at_least(1))
    apply_chat_template: bool
    system_instruction: str | None
    gen_kwargs: str | None


@frozen
class Config:
    runtime: Runtime
    tasks: tuple[str, ...]
    model: Loading
    prompts: Prompting


@frozen
class Paths:
    base: str | Path
    revision: str | None
    adapter: Path
    include_path: Path | None
    chat_template: Path | None


def score_tasks(name: str, paths: Paths, config: Config) -> Run[Config]:
    """Writes receipts/NAME.json and artifacts/NAME/."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("lm-eval runs here as one process: start it without torchrun")
    require_device(config.runtime.device)
    adapter, include_path, template = paths.adapter, paths.include_path, paths.chat_template
    require_adapter_files(adapter)
    base = find_base(paths.base, paths.revision, adapter)
    project, outside = Project.find(), base.as_input | {"adapter": adapter}
    outside |= {"chat-template": template} if template else {}
    scores, samples = (f"artifacts/{name}/{file}" for file in ("results.json", "samples.jsonl"))
    declared = Declaration(name, outs=(scores, samples))
    if include_path and is_outside(project.relative(include_path)):
        outside["include-path"] = include_path
    elif include_path:
        declared = evolve(declared, deps=(project.relative(include_path),))
    if not is_outside(project.relative(adapter)):  # `verify` cannot find a role again
        declared = evolve(declared, deps=(*declared.deps, project.relative(adapter)))
    results: dict[str, Any] = {}

    def score(run: Run[Config]) -> None:
        manager = find_tasks(config.tasks, include_path)
        loading: dict[str, Any] = asdict(config.model) | {"device": config.runtime.device}
        model = AdaptedLM(base, adapter, chat_template=template, **loading)
        results.update(run_tasks(model, config.tasks, manager, **asdict(config.prompts)))
        _report(project, run, results)

    set_determinism(config.runtime, seed=0)
    command = ["harness", *sys.argv[1:]]
    # All that can refuse is in `accept`, so that a refusal leaves the last score as it was.
    options: dict[str, Any] = {"config": config, "outside": outside, "accept": score}
    with record(project, declared, Config, command, _PACKAGES, **options) as run:
        lines = (json.dumps(jsonable(row), sort_keys=True) + "\n" for row in answers(results))
        write_atomically(project.root / samples, "".join(lines).encode())
        table = json.dumps({"results": jsonable(plain(results["results"]))}, indent=2)
        write_atomically(project.root / scores, f"{table}\n".encode())
        report_metrics(run, [scores])
    return run


def _report(project: Project, run: Run[Config], results: dict[str, Any]) -> None:
    observed, tasks = results["config"]["harness"], identify_tasks(results)
    # Only lm-eval knows where a task's documents lie, so these inputs are digested as they ran.
    asked = {f"task {name}": parts | {"outside": True} for name, parts in tasks.items()}
    run.inputs = evolve(run.inputs, artifacts={**run.inputs.artifacts, **asked})
    maker = find_maker(project, observed["adapter"], run.outside["adapter"])
    run.report(
        **observed,
        origin={"stage": maker.stage, "receipt": maker.id} if maker else "unknown",
        documents=results["n-samples"],
        answers=digest_value([row["resps"] for row in answers(results)]),
    )
