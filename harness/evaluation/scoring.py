"""From a base, an adapter and examples to predictions, scores and their identities."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import frozen
from torch import distributed

from harness.adapters import InstalledAdapter, install_adapter
from harness.adapters.folder import AdapterFolder, Note, read_adapter
from harness.data.examples import digest_rows, majority_labels
from harness.data.formats import Format, GenerateFormat
from harness.errors import AdapterRefused, HarnessError, KernelDidNotRun, UsageError
from harness.evaluation.completing import Completer
from harness.evaluation.config import Evaluate
from harness.evaluation.loading import load_for_scoring
from harness.evaluation.metrics import Prediction, score_head
from harness.evaluation.predicting import Adapted, ClassPredictor, Predicted
from harness.evaluation.source import BaseSource
from harness.evaluation.tasks import ClassTask, Completion, OwnHeads, Task, choose_task
from harness.evaluation.texts import Encoder, load_encoder, require_same_format
from harness.evaluation.vocabulary import fit_vocabulary
from harness.identity.base import identify_base_cached, read_config
from harness.identity.roles import SCORE_LABEL, score_identity
from harness.kernels.binding import Usage, route_attention
from harness.models.families import family_of
from harness.models.loading import load_base
from harness.recording.stage import Run

BACKBONE = "backbone"


@frozen
class Job:
    base: Path
    adapter: Path
    tokenizer: Path
    examples: Sequence[Any]
    settings: Evaluate
    device: str = "cpu"
    use: str = "torch"
    """The back end of the family's own kernels."""
    classes: Sequence[str] = ()
    base_name: str | None = None
    round_base: bool = False
    remote_code: bool = False
    format: Format | None = None
    """As the params have it. Without one, an adapter's own note says how to make tokens."""
    validation: Sequence[Any] = ()
    source: BaseSource | None = None


@frozen
class Scored:
    predictions: list[Prediction]
    validation: list[Prediction]
    results: dict[str, Any]
    usage: Usage


def score_adapter(job: Job, run: Run[Any]) -> Scored:
    """With a process group, every rank calls this, and the model is sharded over them."""
    _require_possible(job)
    base, adapter = identify_base_cached(job.base), read_adapter(job.adapter)
    config: Mapping[str, Any] = read_config(job.base)
    task, encoder = _choose(job, adapter, config)
    base = _require_same_base(base | {"tokenizer": encoder.digest}, adapter.note)
    model, installed = _install(job, adapter, task, encoder)
    predictor = _predictor(Adapted(model, installed, job.settings, job.device), task, encoder)
    with _bound(model, task, job) as usage:
        test = predictor.predict(job.examples, baseline=True)
        validation = predictor.predict(job.validation, baseline=False) if job.validation else None
    usage.require_ran(backward=False)
    delta = _delta_usage(installed, job.settings)
    form = {"format": installed.note.format} if installed.note.format else {}
    identities = installed.identities(
        {BACKBONE: [], **{_role(head): own for head, own in task.roles(model, installed).items()}},
        base=base,
        # The adapter digest does not cover what its logits are called, nor how its rows are made.
        config={**run.inputs.config, "classes": task.classes, **form},
        runtime=run.runtime(),
        sources=run.inputs.sources,
    )
    results = _score_split(job.examples, test, task, installed.note, identities) | {
        "adapter": installed.digest,
        "base": base | {"loaded": installed.base_weights},
        "task": task.name,
        "arithmetic": installed.arithmetic,
        "install": installed.details,
        "identities": identities,
        "backends": usage.summary() | delta,
        "graph_replays": predictor.graph_replays,
        **form,
    }
    if validation:
        split = _score_split(job.validation, validation, task, installed.note, identities)
        results["validation"] = split
    return Scored(test.rows, validation.rows if validation else [], results, usage)


def _score_split(
    examples: Sequence[Any],
    predicted: Predicted,
    task: Task,
    note: Note,
    identities: Mapping[str, str],
) -> dict[str, Any]:
    rows = digest_rows(examples)
    # With no record of the training labels, the commonest of these is the baseline.
    majority = majority_labels(examples) | note.majority if isinstance(task, ClassTask) else {}
    scores = {
        head: score_head(predicted.rows, head, majority.get(head))
        | {"identity": score_identity(identities.get(_role(head), identities[BACKBONE]), rows)}
        | {"label": SCORE_LABEL}
        for head in task.classes
    }
    return {
        "rows": rows,
        "logits": predicted.logits,
        "unseen_labels": predicted.unseen_labels,
        "truncated": predicted.truncated,
        "scores": scores,
    }


def _delta_usage(installed: InstalledAdapter, settings: Evaluate) -> dict[str, Any]:
    layers = installed.layers.values()
    used = {"backend": settings.delta, "calls": sum(layer.calls for layer in layers)}
    if layers and not used["calls"]:
        raise HarnessError("no adapted layer ran, so this would be the base's score")
    if settings.delta == "fused":  # a layer with an FP32 weight or input is composed all the same
        used["fused_products"] = sum(layer.fused_products for layer in layers)
        if not used["fused_products"]:
            raise KernelDidNotRun(
                "no layer of this model multiplies BF16 by BF16, so none is fused"
            )
    return {"delta": used} if settings.arithmetic == "native" else {}


def _role(head: str) -> str:
    return f"heads.{head}" if head == BACKBONE else head


def _require_possible(job: Job) -> None:
    if job.device == "cpu" and (job.settings.graphs or job.settings.delta == "fused"):
        raise UsageError("CUDA graphs and the fused delta kernel need the device cuda")
    if job.settings.graphs and distributed.is_initialized():
        raise UsageError("CUDA graphs run on one rank only")
    if not job.examples:
        raise UsageError("there are no rows to score")


def _choose(job: Job, adapter: AdapterFolder, config: Mapping[str, Any]) -> tuple[Task, Encoder]:
    trained = adapter.note.format
    if job.format:
        require_same_format(trained, job.format)
    task: Task
    if isinstance(job.format, GenerateFormat):
        task = Completion()
    elif trained.get("task") == "generate":
        raise UsageError(
            "this adapter was trained to generate, in a format of its own: score it with the "
            "pipeline's evaluate stage"
        )
    else:
        task = choose_task(adapter, config, job.examples, job.classes)
    padding = (config.get("text_config") or config).get("pad_token_id")
    is_own = isinstance(task, OwnHeads | Completion)
    return task, load_encoder(job.tokenizer, padding, trained if is_own else None, job.format)


def _require_same_base(base: dict[str, str], note: Note) -> dict[str, str]:
    if other := [part for part, digest in base.items() if note.base.get(part, digest) != digest]:
        lines = (f"\n    {p}: trained on {note.base[p][:12]}, given {base[p][:12]}" for p in other)
        raise AdapterRefused(f"adapter refused: it was trained on another base{''.join(lines)}")
    return base


def _install(
    job: Job, adapter: AdapterFolder, task: Task, encoder: Encoder
) -> tuple[Any, InstalledAdapter]:
    if task.auto_class:
        changes = task.config_changes(encoder)
        model = load_for_scoring(job.base, task.auto_class, round_base=job.round_base, **changes)
    else:
        base = load_base(
            job.base,
            head=isinstance(task, Completion),
            round_to_bf16=job.round_base,
            remote_code=job.remote_code,
        )
        model = base.place("cpu", "bf16").model
    if job.source:
        job.source.label(model)
    resized = fit_vocabulary(model, adapter)
    installed = install_adapter(
        model,
        job.adapter,
        arithmetic=job.settings.arithmetic,
        fused=job.settings.delta == "fused",
        fp32_outputs=task.fp32_outputs(model),
        base_name=job.base_name,
        shard="auto" if distributed.is_initialized() else None,
        device=job.device,
    )
    installed.details |= resized
    return model, installed


def _predictor(adapted: Adapted, task: Task, encoder: Encoder) -> ClassPredictor | Completer:
    if isinstance(task, ClassTask):
        return ClassPredictor(adapted, task, encoder)
    if adapted.settings.graphs or not isinstance(encoder.format, GenerateFormat):
        raise UsageError("evaluate.graphs is for data.task: classify")
    return Completer(adapted, encoder.format)


@contextmanager
def _bound(model: Any, task: Task, job: Job) -> Iterator[Usage]:
    """Another model of an adapter that was trained elsewhere runs as transformers ships it."""
    family = family_of(model)
    if task.auto_class and not family.has_own_kernels:
        yield Usage({})
        return
    route_attention(model)
    with family.bind(family.backends(job.use, job.device, "bf16"), job.device) as usage:
        yield usage
