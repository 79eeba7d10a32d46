"""Run lm-eval's tasks on a model, and digest what was really asked."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from harness.errors import HarnessError, UsageError
from harness.identity.canonical import digest_value

Results = Mapping[str, Any]
# Places. What lies there is digested as documents, and as the files under --include-path.
_NOT_DEFINING = ("data_files", "data_dir", "cache_dir", "config_source")
_TEXTS = ("doc", "target", "arguments")


def find_tasks(names: Sequence[str], include_path: Path | None) -> Any:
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


def run_tasks(model: Any, names: Sequence[str], manager: Any, **options: Any) -> Results:
    """Neither of lm-eval's caches is used: one holds old answers, and the other old prompts."""
    try:
        return lm_eval.simple_evaluate(
            model,
            tasks=list(names),
            task_manager=manager,
            use_cache=None,
            cache_requests=False,
            log_samples=True,
            **options,
        )
    except HarnessError:
        raise
    except Exception as error:  # a task is a program, and may raise anything
        cause = " ".join(str(error).split())[:400]
        raise UsageError(f"lm-eval stopped: {type(error).__name__}: {cause}") from error


def identify_tasks(results: Results) -> dict[str, dict[str, str]]:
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


def answers(results: Results) -> Iterator[dict[str, Any]]:
    """lm-eval's samples, without the documents' text."""
    for name, samples in results["samples"].items():
        for sample in samples:
            yield plain({"task": name} | {k: v for k, v in sample.items() if k not in _TEXTS})


def plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_as_json))


def _digest(value: Any) -> str:
    return digest_value(plain(value))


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
