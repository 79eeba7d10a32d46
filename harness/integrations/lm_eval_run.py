"""Run lm-eval's tasks outside any pipeline, with a receipt of what was really asked."""

import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval
from attrs import asdict, evolve, field, frozen, validators
from lm_eval.tasks import TaskManager

from harness.adapters.folder import require_adapter_files
from harness.config import Arithmetic, BaseFormat, Runtime
from harness.errors import HarnessError, UsageError, one_line
from harness.evaluation.source import find_base
from harness.identity.canonical import digest_value, jsonable
from harness.identity.files import write_atomically
from harness.identity.packages import ALL_PACKAGES
from harness.identity.runtime import require_device
from harness.integrations.lm_eval_model import AdaptedLM
from harness.models.determinism import set_determinism
from harness.project.dvc_yaml import Declaration, Project, is_outside
from harness.receipts.store import find_maker
from harness.recording.run import report_metrics
from harness.recording.stage import Run, record

_PACKAGES = (*ALL_PACKAGES, "lm_eval", "datasets")
Results = Mapping[str, Any]
# Places. What lies there is digested as documents, and as the files under --include-path.
_NOT_DEFINING = ("data_files", "data_dir", "cache_dir", "config_source")
_TEXTS = ("doc", "target", "arguments")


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
    base_format: BaseFormat | None = None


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
    if include_path and is_outside(project.relative(include_path)):
        outside["include-path"] = include_path
    # What lies in the project is a dep, for `verify` cannot find a role again.
    names = (project.relative(path) for path in (include_path, adapter) if path)
    deps = tuple(dep for dep in names if not is_outside(dep))
    declared = Declaration(name, deps=deps, outs=(scores, samples))
    results: dict[str, Any] = {}

    def score(run: Run[Config]) -> None:
        manager = _find_tasks(config.tasks, include_path)
        loading: dict[str, Any] = asdict(config.model) | {"device": config.runtime.device}
        model = AdaptedLM(base, adapter, chat_template=template, **loading)
        results.update(_run_tasks(model, config, manager))
        _report(project, run, results)

    set_determinism(config.runtime, seed=0)
    command = ["harness", *sys.argv[1:]]
    # All that can refuse is in `accept`, so that a refusal leaves the last score as it was.
    options: dict[str, Any] = {"config": config, "outside": outside, "accept": score}
    with record(project, declared, Config, command, _PACKAGES, **options) as run:
        lines = (json.dumps(jsonable(row), sort_keys=True) + "\n" for row in _answers(results))
        write_atomically(project.root / samples, "".join(lines).encode())
        table = json.dumps({"results": jsonable(_plain(results["results"]))}, indent=2)
        write_atomically(project.root / scores, f"{table}\n".encode())
        report_metrics(run, [scores])
    return run


def _report(project: Project, run: Run[Config], results: dict[str, Any]) -> None:
    observed, tasks = results["config"]["harness"], _identify_tasks(results)
    # Only lm-eval knows where a task's documents lie, so these inputs are digested as they ran.
    asked = {f"task {name}": parts | {"outside": True} for name, parts in tasks.items()}
    run.inputs = evolve(run.inputs, artifacts={**run.inputs.artifacts, **asked})
    maker = find_maker(project, observed["adapter"], run.outside["adapter"])
    run.report(
        **observed,
        origin={"stage": maker.stage, "receipt": maker.id} if maker else "unknown",
        documents=results["n-samples"],
        answers=digest_value([row["resps"] for row in _answers(results)]),
    )


def _find_tasks(names: Sequence[str], include_path: Path | None) -> Any:
    """The index of lm-eval's own tasks takes many seconds, so it is built only if needed."""
    manager = TaskManager(include_path=include_path, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=include_path)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        raise UsageError(
            f"lm-eval has no task {unknown[0]!r}; `lm-eval ls tasks` lists its own, "
            "and --include-path names a folder of yours"
        )
    return manager


def _run_tasks(model: AdaptedLM, config: Config, manager: Any) -> Results:
    # One of lm-eval's caches holds old answers, and the other old prompts.
    options = asdict(config.prompts) | {"use_cache": None, "cache_requests": False}
    try:
        return lm_eval.simple_evaluate(
            model, tasks=list(config.tasks), task_manager=manager, log_samples=True, **options
        )
    except HarnessError:
        raise
    except Exception as error:  # a task is a program, and may raise anything
        cause = one_line(error)[:400]
        raise UsageError(f"lm-eval stopped: {type(error).__name__}: {cause}") from error


def _identify_tasks(results: Results) -> dict[str, dict[str, str]]:
    """`prompts` covers few-shot examples, the chat template and the targets too."""
    identities = {}
    for name, samples in results["samples"].items():
        parts = {
            "definition": _digest(_without_places(results["configs"][name])),
            "documents": _digest([_digest(sample["doc"]) for sample in samples]),
            "prompts": _digest([_digest([s["arguments"], s["target"]]) for s in samples]),
        }
        identities[name] = parts | {"sha256": digest_value(parts)}
    return identities


def _answers(results: Results) -> Iterator[dict[str, Any]]:
    """lm-eval's samples, without the documents' text."""
    for name, samples in results["samples"].items():
        for sample in samples:
            yield _plain({"task": name} | {k: v for k, v in sample.items() if k not in _TEXTS})


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_as_json))


def _digest(value: Any) -> str:
    return digest_value(_plain(value))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if inspect.isfunction(value) or inspect.isclass(value):
        return inspect.getsource(value)  # its repr holds an address
    return str(value)


def _without_places(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _without_places(v) for k, v in config.items() if k not in _NOT_DEFINING}
