"""From a base, an adapter and examples to predictions, scores and their identities."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from attrs import frozen
from torch import Tensor, distributed

from harness.adapters import Graphs, InstalledAdapter, install_adapter
from harness.adapters.folder import Note, read_adapter
from harness.config import Evaluate
from harness.data.examples import Example, count_labels, digest_rows, majority_labels
from harness.errors import AdapterRefused, HarnessError, UsageError
from harness.evaluation.loading import load_for_scoring, require_base_files
from harness.evaluation.predicting import Forward, choose_classes, compute_logits
from harness.evaluation.tasks import OwnHeads, Task, TokenRow, choose_task, is_qwen
from harness.evaluation.texts import Encoder, load_encoder
from harness.identity.artifacts import identify_cached
from harness.identity.files import read_limited
from harness.identity.roles import SCORE_LABEL, score_identity
from harness.identity.strict_json import load_object
from harness.identity.weights import digest_tensors
from harness.kernels.binding import Usage, bind_kernels, model_backends
from harness.metrics import Prediction, score_head
from harness.receipts.recording import Run

BACKBONE = "backbone"
_CONFIG_BYTES = 16 << 20


@frozen
class Job:
    base: Path
    adapter: Path
    tokenizer: Path
    examples: Sequence[Example]
    settings: Evaluate
    device: str = "cpu"
    use: str = "torch"
    """The back end of Qwen3.5's own kernels."""
    classes: Sequence[str] = ()
    base_name: str | None = None
    round_base: bool = False


@frozen
class Scored:
    predictions: list[Prediction]
    results: dict[str, Any]
    usage: Usage


def score_adapter(job: Job, run: Run[Any]) -> Scored:
    """With a process group, every rank calls this, and the model is sharded over them."""
    _require_possible(job)
    config = load_object(read_limited(job.base / "config.json", _CONFIG_BYTES), "config.json")
    adapter = read_adapter(job.adapter)
    task = choose_task(adapter, config, job.examples, job.classes)
    padding = (config.get("text_config") or config).get("pad_token_id")
    encoder = load_encoder(job.tokenizer, padding, bare=isinstance(task, OwnHeads))
    base = _identify_base(job.base, encoder, adapter.note)
    model, installed = _install(job, task, encoder)
    unseen = _count_unseen_labels(task, job.examples)
    with _bound(model, job) as usage:
        logits, without_delta, replays = _run_model(job, task, encoder, model, installed)
    usage.require_ran(backward=False)
    predictions = _tabulate(task, job.examples, logits, without_delta)
    roles = task.roles(model, installed)
    identities = installed.identities(
        {BACKBONE: [], **roles},
        base=base,
        # The adapter digest does not cover what its logits are called.
        config={**run.inputs.config, "classes": task.classes},
        runtime=run.runtime(),
        sources=run.inputs.sources,
    )
    rows = digest_rows(job.examples)
    # With no record of the training labels, the commonest of these is the baseline.
    majority = majority_labels(job.examples) | installed.note.majority
    scores = {
        head: score_head(predictions, head, majority[head])
        | {"identity": score_identity(identities[head if head in roles else BACKBONE], rows)}
        | {"label": SCORE_LABEL}
        for head in task.classes
    }
    calls = sum(layer.calls for layer in installed.layers.values())
    delta = {"delta": {"backend": job.settings.delta, "calls": calls}}
    results = {
        "adapter": installed.digest,
        "base": base | {"loaded": installed.base_weights},
        "rows": rows,
        "task": task.name,
        "arithmetic": installed.arithmetic,
        "install": installed.details,
        "identities": identities,
        "backends": usage.summary() | (delta if job.settings.arithmetic == "native" else {}),
        "graph_replays": replays,
        "logits": digest_tensors(logits),
        "unseen_labels": unseen,
        "scores": scores,
    }
    return Scored(predictions, results, usage)


def _require_possible(job: Job) -> None:
    require_base_files(job.base)
    if job.device == "cpu" and (job.settings.graphs or job.settings.delta == "fused"):
        raise UsageError("CUDA graphs and the fused delta kernel need the device cuda")
    if job.settings.graphs and distributed.is_initialized():
        raise UsageError("CUDA graphs run on one rank only")
    if not job.examples:
        raise UsageError("there are no rows to score")
    for head, counts in count_labels(job.examples).items():
        if not counts:
            raise UsageError(f"no row to score has a label for the head {head!r}")
    if BACKBONE in job.examples[0].labels:
        raise UsageError(f"a head cannot be called {BACKBONE}, which is the model's own role")


def _identify_base(folder: Path, encoder: Encoder, note: Note) -> dict[str, str]:
    base = {
        "weights": identify_cached(folder)["weights"],
        "config": identify_cached(folder / "config.json")["sha256"],
        "tokenizer": encoder.digest,
    }
    if other := [part for part, digest in base.items() if note.base.get(part, digest) != digest]:
        lines = (f"\n    {p}: trained on {note.base[p][:12]}, given {base[p][:12]}" for p in other)
        raise AdapterRefused(f"adapter refused: it was trained on another base{''.join(lines)}")
    return base


def _install(job: Job, task: Task, encoder: Encoder) -> tuple[Any, InstalledAdapter]:
    options = task.load_options(encoder)
    model = load_for_scoring(job.base, task.auto_class, round_base=job.round_base, **options)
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
    return model, installed


def _count_unseen_labels(task: Task, examples: Sequence[Example]) -> dict[str, int]:
    """Such rows count as wrong. If they are most of the rows, the labels are spelt another way."""
    unseen = {}
    for head, names in task.classes.items():
        labels = [label for example in examples if (label := example.labels[head]) is not None]
        strange = [label for label in labels if label not in names]
        if 2 * len(strange) > len(labels):
            raise UsageError(
                f"{len(strange)} of {len(labels)} labels of {head}, as {strange[0]!r}, are not "
                f"among its classes ({', '.join(names[:8])}{', ...' * (len(names) > 8)}); "
                "for an adapter that lists none, give them in order with --classes"
            )
        unseen[head] = len(strange)
    return unseen


@contextmanager
def _bound(model: Any, job: Job) -> Iterator[Usage]:
    if not is_qwen(model):
        yield Usage({})
        return
    # transformers makes no mask for an attention that it does not know, even inside a graph.
    model.config.get_text_config()._attn_implementation = "bound"
    with bind_kernels(model_backends(job.use, job.device, "bf16"), job.device) as usage:
        yield usage


def _run_model(
    job: Job, task: Task, encoder: Encoder, model: Any, installed: InstalledAdapter
) -> tuple[dict[str, Tensor], dict[str, Tensor], int]:
    rows = task.encode(encoder, [example.text for example in job.examples])
    limit = _require_rows_fit(rows, job.examples, model)
    forward: Forward = partial(task.forward, model, installed)
    graphs = Graphs(installed, forward) if job.settings.graphs else None
    logits = partial(
        compute_logits,
        forward if graphs is None else graphs,
        rows,
        batch=job.settings.batch,
        padding=encoder.padding,
        device=job.device,
        limit=limit,
    )
    adapted = logits()
    if installed.layers and not any(layer.calls for layer in installed.layers.values()):
        raise HarnessError("no adapted layer ran, so this would be the base's score")
    with installed.without_delta():
        return adapted, logits(), 0 if graphs is None else graphs.replays


def _require_rows_fit(rows: Sequence[TokenRow], examples: Sequence[Example], model: Any) -> int:
    """Gives the most tokens that the model takes. No row is ever cut short."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 30)
    positions = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    limit -= 0 if positions is None else positions + 1  # RoBERTa's start after the padding's id
    vocabulary = len(model.get_input_embeddings().weight)
    for index, row in enumerate(rows):
        name = examples[index * len(examples) // len(rows)].id
        if not 0 < len(row.tokens) <= limit:
            raise UsageError(
                f"row {name} has {len(row.tokens)} tokens; the base takes 1 to {limit}"
            )
        if max(row.tokens) >= vocabulary:
            raise UsageError(f"row {name} has a token that the base lacks: is this its tokenizer?")
    return limit


def _tabulate(
    task: Task,
    examples: Sequence[Example],
    logits: Mapping[str, Tensor],
    without_delta: Mapping[str, Tensor],
) -> list[Prediction]:
    ids = [example.id for example in examples]
    chosen = (choose_classes(task, dict(values), ids) for values in (logits, without_delta))
    return [
        {"id": example.id, "label": example.labels, "predicted": predicted, "base": base}
        for example, predicted, base in zip(examples, *chosen, strict=True)
    ]
