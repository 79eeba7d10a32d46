"""`harness evaluate` and `lm-eval`: a score with a receipt, for an adapter trained anywhere."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish, option
from harness.cli.render.text import Row, aligned, count, shown
from harness.config import GENERIC
from harness.config.structuring import structure
from harness.errors import UsageError, require_train_extra
from harness.evaluation.report import score_table
from harness.receipts.base_format import TRAINED_ON, name_base_format
from harness.receipts.results import NONE_ALONE, LmEvalResults, Maker, PredictResults, ScoreResults

_Results = ScoreResults | PredictResults | LmEvalResults
_RECOGNISED = {
    "digest": "the adapter's own, by digest",
    "name": "the adapter's own, by name only",
    "assertion": "the adapter's own, by your word only",
    "nothing": "unchecked: the adapter names no base",
}


_Base = Annotated[str, option("The base model's folder, or its name on the hub.")]
_Adapter = Annotated[Path, option("The PEFT adapter's folder.")]
_Arithmetic = Annotated[str, typer.Option(help="native, peft or merged.")]
_Device = Annotated[str, typer.Option(help="cpu or cuda.")]
_Threads = Annotated[int, typer.Option(help="CPU threads.")]
BaseName = Annotated[str | None, option("The name by which the adapter knows it.")]
Revision = Annotated[str | None, option("Of a base on the hub. Default: the adapter's.")]
RoundBase = Annotated[bool, option("Round a wider base to BF16.", "--round-base")]
BaseFormat = Annotated[str | None, option("nf4 or bf16. Default: as it was trained, or stored.")]
Family = Annotated[str, typer.Option(help="auto, or generic for any other causal model.")]
Tokenizer = Annotated[Path | None, option("Default: the adapter's, or the base's.")]
Format = Annotated[str | None, option("As data.format. Default: the file's own.", "--format")]
Chat = Annotated[bool | None, option("Generate in a chat. Default: if there is a template.")]
ChatTemplate = Annotated[Path | None, option("A Jinja file. Default: the adapter's.")]
MaxNewTokens = Annotated[int | None, option("Default: the adapter's data.max_tokens, or 512.")]


def evaluate(
    base: _Base,
    adapter: _Adapter,
    data: Annotated[Path, option("Labelled rows: a file, a folder of shards, or a glob.")],
    text: Annotated[str, typer.Option(help="The column of texts.")] = "text",
    label: Annotated[
        list[str] | None, option("A column of labels. Default: the adapter's heads, or `label`.")
    ] = None,
    classes: Annotated[str, option("Class names in the logits' order, with commas.")] = "",
    generate: Annotated[
        bool, option("Score another's CAUSAL_LM by its answers.", "--generate")
    ] = False,
    shape: Format = None,
    prompt: Annotated[str | None, option("The column of prompts.")] = None,
    completion: Annotated[str | None, option("The column of their answers.")] = None,
    messages: Annotated[str | None, option("The column of chats.")] = None,
    metric: Annotated[list[str] | None, option("As in evaluate.metrics. Repeatable.")] = None,
    max_new_tokens: MaxNewTokens = None,
    chat: Chat = None,
    chat_template: ChatTemplate = None,
    tokenizer: Tokenizer = None,
    arithmetic: _Arithmetic = "native",
    device: _Device = "cpu",
    delta: Annotated[str, typer.Option(help="torch, or fused: gated, then used.")] = "torch",
    graphs: Annotated[bool, option("Replay CUDA graphs.", "--graphs")] = False,
    batch: Annotated[int, typer.Option(help="Sequences in a batch.")] = 64,
    threads: _Threads = 2,
    base_name: BaseName = None,
    revision: Revision = None,
    round_base: RoundBase = False,
    base_format: BaseFormat = None,
    family: Family = "auto",
    name: Annotated[str, typer.Option(help="Writes receipts/NAME.json.")] = "score",
    as_json: JsonFlag = False,
) -> None:
    """Score an adapter, with a receipt. Under torchrun, the model is sharded over the ranks."""
    require_train_extra()
    from harness.standalone.evaluate import Config, Paths, evaluate_adapter

    values = {
        "runtime": {"device": device, "threads": threads},
        "evaluate": {"batch": batch, "arithmetic": arithmetic, "delta": delta, "graphs": graphs}
        | {"metrics": metric or [], "max_new_tokens": max_new_tokens, "base_format": base_format},
        "text": text,
        "labels": label or [],
        "classes": split_classes(classes),
        "generate": generate,
        "columns": {"format": shape, "prompt": prompt, "completion": completion}
        | {"messages": messages, "text": text if shape == "text" else None},
        "chat": chat,
        "base_name": base_name,
        "round_base": round_base,
        "family": family,
    }
    paths = Paths(base, adapter, data, tokenizer, revision, chat_template)
    with warnings_worded():
        run = evaluate_adapter(name, paths, structure(values, Config))
    if run.receipt is not None:  # rank 0 reports
        receipt = f"receipts/{name}.json"
        lines = _score_lines(ScoreResults.read(run.results), receipt)
        finish(lines, as_json=as_json, receipt=receipt, **run.results)


def split_classes(classes: str) -> list[str]:
    return [part.strip() for part in classes.split(",")] if classes else []


@contextlib.contextmanager
def warnings_worded() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        yield


def provenance_lines(results: ScoreResults | PredictResults) -> Iterator[str]:
    yield f"adapter     {results.adapter!s:.12}, {_name_origin(results)}"
    recognised = _RECOGNISED[results.install["base_recognised_by"]]
    yield f"base        {results.base['weights'][:12]}, {_name_base(results)}, {recognised}"
    yield f"arithmetic  {results.arithmetic}"
    if results.family == GENERIC:
        yield f"gates       {NONE_ALONE}"
    if results.format and "chat_template" in results.format:
        template = results.format["chat_template"]
        how = f"in the chat template {template:.12}" if template else "as plain text"
        yield f"prompts     {how}"
    yield from (f"note        {note}" for note in _install_notes(results))


def _score_lines(results: ScoreResults, receipt: str) -> Iterator[str]:
    yield from score_table(results)
    yield ""
    yield from provenance_lines(results)
    for head, unseen in results.unseen_labels.items():
        if unseen:
            yield f"note        {unseen} labels of {head} are not its classes, and count as wrong"
    yield f"receipt     {receipt}"


def lm_eval(
    base: _Base,
    adapter: _Adapter,
    tasks: Annotated[str, option("Names of tasks or groups, with commas.")],
    include_path: Annotated[Path | None, option("A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, option("Default: each task's own.")] = None,
    limit: Annotated[int | None, option("Only the first documents of each task.")] = None,
    chat: Annotated[bool, option("As in lm-eval.", "--apply-chat-template")] = False,
    chat_template: ChatTemplate = None,
    thinking: Annotated[bool | None, option("In a chat. Default: as it was trained.")] = None,
    system_instruction: Annotated[str | None, option("As in lm-eval.")] = None,
    gen_kwargs: Annotated[str | None, option("As in lm-eval: key=value, with commas.")] = None,
    max_length: Annotated[int | None, option("Default: the base's.")] = None,
    batch: Annotated[int, typer.Option(help="Requests in a batch.")] = 8,
    arithmetic: _Arithmetic = "native",
    device: _Device = "cpu",
    threads: _Threads = 2,
    base_name: BaseName = None,
    revision: Revision = None,
    round_base: RoundBase = False,
    base_format: BaseFormat = None,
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
        | {"base_name": base_name, "round_base": round_base, "thinking": thinking}
        | {"base_format": base_format},
        "prompts": {"num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": chat}
        | {"system_instruction": system_instruction, "gen_kwargs": gen_kwargs},
    }
    paths = Paths(base, revision, adapter, include_path, chat_template)
    with contextlib.redirect_stdout(sys.stderr):  # lm-eval and its tasks print as they work
        run = score_tasks(name, paths, structure(values, Config))
    receipt = f"receipts/{name}.json"
    lines = aligned([*_lm_eval_rows(LmEvalResults.read(run.results)), ("receipt", receipt)])
    finish(lines, as_json=as_json, receipt=receipt, **run.results)


def _lm_eval_rows(results: LmEvalResults) -> Iterator[Row]:
    for key, value in (results.metrics or {}).items():
        yield "metric", f"{key} {shown(value)}"
    layers = count(results.delta["layers"], "adapted layer")
    yield "adapter", f"{shown(results.adapter)}, {_name_origin(results)}; {layers}"
    base = f"{shown(results.base['weights'])}, {_name_base(results)}"
    yield "base", f"{base}, recognised by {results.install['base_recognised_by']}"
    yield "arithmetic", results.arithmetic
    for note in (*_install_notes(results), *results.prompting["remarks"]):
        yield "note", note


def _name_origin(results: _Results) -> str:
    origin = results.origin
    return f"made by {origin.stage}" if isinstance(origin, Maker) else "of unknown origin"


def _name_base(results: _Results) -> str:
    if not (source := results.base_source):
        return "unnamed"
    return source.name + (f" at {source.revision[:12]}" if source.revision else "")


def _install_notes(results: _Results) -> Iterator[str]:
    if held := name_base_format(results.base, results.install.get(TRAINED_ON)):
        yield f"the adapter ran on {held}"
    for tower, number in results.install.get("left_out", {}).items():
        yield f"{number} tensors for the vision tower ({tower}) were left out: no text passes it"
    if sizes := results.install.get("vocabulary"):
        yield f"the vocabulary was resized from {sizes['stored']:,} to {sizes['trained']:,} tokens"
