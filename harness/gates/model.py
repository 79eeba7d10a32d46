"""The gates on the whole tiny model, with PEFT's LoRA and the real training step."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from attrs import frozen
from torch import Tensor

from harness.config import TINY_VOCABULARY
from harness.data.batches import MISSING, Row, collate
from harness.gates.gate import Gate, Variant, Workload, each_backend
from harness.gates.repeat import bit_difference
from harness.gates.report import Figure, Report, fault, largest_difference
from harness.kernels.backends import LAUNCH_EVIDENCE
from harness.kernels.binding import bind_kernels, model_backends
from harness.models.classifier import Classifier
from harness.models.loading import load_base
from harness.models.tiny import build_tiny, save_tiny
from harness.training.lora import add_lora, load_adapter, save_adapter, trainable
from harness.training.step import accumulate_gradients, make_optimizer, train_step

_CLASSES = {"three": 3, "five": 5, "eleven": 11}
# Unevenly missing, so that a loss averaged by micro-batch weighs the rows differently.
_MISSING = {(0, "five"), (2, "eleven"), (3, "three")}
_NEGLIGIBLE = 1e-6


@frozen
class Bounds:
    logits: float
    gradient: float | None
    cosine_gap: float
    norm_ratio_gap: float
    padding: float
    split: float
    split_cosine_gap: float


BOUNDS = {
    "fp32": Bounds(1e-4, 1e-3, 1e-6, 5e-4, 5e-5, 2e-4, 1e-6),
    "bf16": Bounds(5e-2, None, 1e-2, 5e-2, 3e-2, 0.1, 1e-3),
}


def gradient_parity(variant: Variant) -> Report:
    """fla against the PyTorch path, and that path against the step-by-step references."""
    model, rows, bounds = _model(variant), _rows(37, 64, 9, 120), BOUNDS[variant.precision]
    slow = "torch" if variant.backend == "fla" else "stepwise"
    with _bound(variant):
        logits, gradients = _logits_and_gradients(model, [rows])
    with _bound(variant, {"gdn": slow, "conv": slow, "attention": "composed"}):
        expected_logits, expected = _logits_and_gradients(model, [rows])

    difference = largest_difference(logits, expected_logits)
    figures = [Figure("logits", "relative difference", difference, bounds.logits)]
    largest = max(float(gradient.norm()) for gradient in expected.values())
    skipped = 0
    for name, reference in expected.items():
        found = gradients[name]
        if max(found.norm(), reference.norm()) < _NEGLIGIBLE * largest:
            skipped += 1
            continue
        ratio_gap = abs(float(found.norm() / reference.norm()) - 1)
        figures.append(Figure(name, "1 - cosine", _cosine_gap(found, reference), bounds.cosine_gap))
        figures.append(Figure(name, "norm ratio off 1 by", ratio_gap, bounds.norm_ratio_gap))
        if bounds.gradient is not None:
            difference = largest_difference(found, reference)
            figures.append(Figure(name, "relative difference", difference, bounds.gradient))
    return Report(figures, {"negligible_gradients": skipped})


def padding(variant: Variant) -> Report:
    model, rows = _model(variant), _rows(71, 23, 5)
    with _bound(variant, backward=False), torch.no_grad():
        alone, padded = _logits(model, rows[1:2])[0], _logits(model, rows)[1]
        tokens = collate(rows[1:2], variant.device).tokens
        last = model.backbone(input_ids=tokens, use_cache=False).last_hidden_state[0, -1]
        unpooled = torch.cat(list(model.heads(last).values()))
    bound = BOUNDS[variant.precision].padding
    return Report(
        Figure(name, "relative difference", largest_difference(found, expected), bound)
        for name, found, expected in (
            ("logits of the padded row", padded, alone),
            ("logits of the pooled token", alone, unpooled),
        )
    )


def loss_split(variant: Variant) -> Report:
    model, rows, bounds = _model(variant), _rows(30, 31, 60, 12), BOUNDS[variant.precision]
    with _bound(variant):
        whole, split = (
            torch.cat([*_logits_and_gradients(model, parts)[1].values()])
            for parts in ([rows], [rows[:2], rows[2:]])
        )
    name = "LoRA gradients"
    return Report(
        [
            Figure(name, "1 - cosine", _cosine_gap(split, whole), bounds.split_cosine_gap),
            Figure(name, "relative difference", largest_difference(split, whole), bounds.split),
        ]
    )


def save_and_load(variant: Variant) -> Report:
    model, rows = _model(variant), _rows(37, 9)
    with tempfile.TemporaryDirectory() as folder:
        save_adapter(model, Path(folder), {})
        try:
            loaded = load_adapter(_base(variant), Path(folder), _CLASSES)
        except RuntimeError as error:
            return Report([fault("adapter", " ".join(str(error).split()))])
    with _bound(variant, backward=False), torch.no_grad():
        before, after = _logits(model, rows).cpu(), _logits(loaded, rows).cpu()
    if not before.isfinite().all() or not before.any():
        return Report([fault("logits", "they are not finite, or all zero")])
    return Report([bit_difference("logits", before, after, "the loaded adapter")])


def training_steps(variant: Variant) -> Workload:
    def three_steps() -> dict[str, Tensor]:
        torch.manual_seed(variant.bench.seed)
        model = _model(variant, dropout=0.1).train()
        optimizer = make_optimizer(model, lr=1e-3)
        with _bound(variant):
            losses = [train_step(model, optimizer, [_rows(9, 20), _rows(70, 33)]) for _ in range(3)]
        return {"losses": torch.tensor(losses), **trainable(model)}

    return Workload(three_steps, {}, backward=False)


def _base(variant: Variant) -> torch.nn.Module:
    bench = variant.bench
    if bench.tiny:
        return load_base(bench.tiny, variant.device, variant.precision)
    with tempfile.TemporaryDirectory() as folder:
        save_tiny(build_tiny(bench.shapes, bench.seed), bench.shapes, Path(folder))
        return load_base(Path(folder), variant.device, variant.precision)


def _model(variant: Variant, dropout: float = 0.0) -> Classifier:
    base = _base(variant)
    torch.manual_seed(variant.bench.seed)
    model = add_lora(base, _CLASSES, rank=8, alpha=8, dropout=dropout)
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            if "lora_B" in name:  # PEFT starts B at zero, which leaves A without a gradient
                parameter.copy_(0.02 * torch.randn(parameter.shape))
    return model.eval()


def _rows(*lengths: int) -> list[Row]:
    return [
        Row(
            torch.randint(1, TINY_VOCABULARY, (length,)).tolist(),
            {
                head: MISSING if (index, head) in _MISSING else int(torch.randint(count, ()))
                for head, count in _CLASSES.items()
            },
        )
        for index, length in enumerate(lengths)
    ]


@contextmanager
def _bound(
    variant: Variant, chosen: Mapping[str, str] | None = None, *, backward: bool = True
) -> Iterator[None]:
    chosen = chosen or model_backends(variant.backend, variant.device, variant.precision)
    with bind_kernels(chosen, variant.device) as usage:
        yield
    usage.require_ran(backward=backward)


def _logits(model: Classifier, rows: Sequence[Row]) -> Tensor:
    batch = collate(rows, str(next(model.parameters()).device))
    return torch.cat(list(model(batch.tokens, batch.lengths).values()), dim=1)


def _logits_and_gradients(
    model: Classifier, parts: Sequence[Sequence[Row]]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The LoRA gradients only: those of the heads would swamp them."""
    seen: list[Tensor] = []
    model.zero_grad()
    with model.register_forward_hook(lambda *call: seen.append(torch.cat([*call[2].values()], 1))):
        accumulate_gradients(model, parts)
    gradients = {
        name.removeprefix("backbone.base_model.model.").replace(".default.weight", ""): (
            torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        )
        for name, tensor in trainable(model).items()
        if "lora_" in name
    }
    return torch.cat(seen), {name: value.double().flatten() for name, value in gradients.items()}


def _cosine_gap(found: Tensor, expected: Tensor) -> float:
    return abs(1 - float(found @ expected / (found.norm() * expected.norm())))


def _those_that_train(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    """Interpreted kernels never train, so on a CPU only their gradients go through the model."""
    return each_backend(device, [name for name in wanted if (device, name) != ("cpu", "fla")])


_FORWARD = {"fla": (LAUNCH_EVIDENCE["gdn"][0], LAUNCH_EVIDENCE["conv"][0])}
MODEL_GATES = (
    Gate(
        "gradient-parity",
        each_backend,
        parity=lambda _: {"gradient-parity": gradient_parity},
        triton=_FORWARD,
    ),
    Gate("padding", _those_that_train, parity=lambda _: {"padding": padding}, triton=_FORWARD),
    Gate(
        "loss-split",
        _those_that_train,
        parity=lambda _: {"loss-split": loss_split},
        triton=_FORWARD,
    ),
    Gate(
        "save-load",
        _those_that_train,
        parity=lambda _: {"save-load": save_and_load},
        triton=_FORWARD,
    ),
    Gate(
        "training",
        _those_that_train,
        repeat=lambda _: {"training": training_steps},
        triton=_FORWARD,
    ),
)
