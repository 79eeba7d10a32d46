"""`harness lm-eval`: lm-evaluation-harness's tasks, with a receipt."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli.output import JsonFlag, finish
from harness.cli.render.adapters import install_notes, name_base, name_origin
from harness.cli.render.text import Row, aligned, count, shown
from harness.config.structuring import structure
from harness.errors import UsageError, require_train_extra
from harness.receipts.results import LmEvalResults


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


def lm_eval(
    base: Annotated[str, _option("The base model's folder, or its name on the hub.")],
    adapter: Annotated[Path, _option("The PEFT adapter's folder.")],
    tasks: Annotated[str, _option("Names of tasks or groups, with commas.")],
    include_path: Annotated[Path | None, _option("A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, _option("Default: each task's own.")] = None,
    limit: Annotated[int | None, _option("Only the first documents of each task.")] = None,
    chat: Annotated[bool, _option("As in lm-eval.", "--apply-chat-template")] = False,
    chat_template: Annotated[Path | None, _option("A Jinja file. Default: the adapter's.")] = None,
    thinking: Annotated[bool | None, _option("In a chat. Default: as it was trained.")] = None,
    system_instruction: Annotated[str | None, _option("As in lm-eval.")] = None,
    gen_kwargs: Annotated[str | None, _option("As in lm-eval: key=value, with commas.")] = None,
    max_length: Annotated[int | None, _option("Default: the base's.")] = None,
    batch: Annotated[int, typer.Option(help="Requests in a batch.")] = 8,
    arithmetic: Annotated[str, typer.Option(help="native, peft or merged.")] = "native",
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    threads: Annotated[int, typer.Option(help="CPU threads.")] = 2,
    base_name: Annotated[str | None, _option("The name by which the adapter knows it.")] = None,
    revision: Annotated[
        str | None, _option("Of a base on the hub. Default: the adapter's.")
    ] = None,
    round_base: Annotated[bool, _option("Round a wider base to BF16.", "--round-base")] = False,
    name: Annotated[str, typer.Option(help="Writes receipts/NAME.json.")] = "lm-eval",
    as_json: JsonFlag = False,
) -> None:
    """Score an adapter on lm-evaluation-harness's tasks, with a receipt."""
    require_train_extra()
    if find_spec("lm_eval") is None:
        raise UsageError("the `lm-eval` extra is not installed: run `pip install lm-eval`")
    if not chat and (chat_template or thinking is not None):
        raise UsageError("--chat-template and --[no-]thinking need --apply-chat-template")
    from harness.integrations.lm_eval_run import Config, Paths, score_tasks

    values = {
        "runtime": {"device": device, "threads": threads},
        "tasks": list(dict.fromkeys(task.strip() for task in tasks.split(","))),
        "model": {"batch_size": batch, "max_length": max_length, "arithmetic": arithmetic}
        | {"base_name": base_name, "round_base": round_base, "thinking": thinking},
        "prompts": {"num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": chat}
        | {"system_instruction": system_instruction, "gen_kwargs": gen_kwargs},
    }
    paths = Paths(base, revision, adapter, include_path, chat_template)
    with contextlib.redirect_stdout(sys.stderr):  # lm-eval and its tasks print as they work
        run = score_tasks(name, paths, structure(values, Config))
    receipt = f"receipts/{name}.json"
    lines = aligned([*_rows(LmEvalResults.read(run.results)), ("receipt", receipt)])
    finish(lines, as_json=as_json, receipt=receipt, **run.results)


def _rows(results: LmEvalResults) -> Iterator[Row]:
    yield from (
        ("metric", f"{key} {shown(value)}") for key, value in (results.metrics or {}).items()
    )
    layers = count(results.delta["layers"], "adapted layer")
    yield "adapter", f"{shown(results.adapter)}, {name_origin(results)}; {layers}"
    base = f"{shown(results.base['weights'])}, {name_base(results)}"
    yield "base", f"{base}, recognised by {results.install['base_recognised_by']}"
    yield "arithmetic", results.arithmetic
    for note in (*install_notes(results), *results.prompting["remarks"]):
        yield "note", note
