"""The model, rows and bounds that the model gates share."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.config import TINY_VOCABULARY
from harness.data.batches import collate
from harness.data.rows import MISSING, Row
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.report import Report, fault
from harness.gates.repeat import bit_difference
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.mode import portable_arithmetic
from harness.kernels.usage import Usage
from harness.models.families.interface import ModelFamily
from harness.models.families.qwen3_5 import build_tiny, save_tiny
from harness.models.heads import Heads, ModelWithHead, NextToken
from harness.models.loading import Base, load_base
from harness.models.placement import Placement
from harness.training.experts import keep_unmerged, routed_layers
from harness.training.lora import add_lora, trainable
from harness.training.optimizer import Optimizer
from harness.training.targets import lora_targets

CLASSES = {"three": 3, "five": 5, "eleven": 11}
# Unevenly missing, so that a loss averaged by micro-batch weighs the rows differently.
_MISSING = {(0, "five"), (2, "eleven"), (3, "three")}
_NOISE, _B_DEVIATION = 0.15, 0.02
RANK, ALPHA = 8, {False: 12, True: 4}
"""By rsLoRA, for a like scale and so like rounding. A scale of 1 would hide its being left out."""
_WEIGHT_DECAY, _MAX_GRAD_NORM = 0.7, 0.3
"""Neither is a default anywhere. The decay is large, so that it is a clear part of an update."""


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


def tiny_base(variant: Variant, *, head: bool = False, placement: Placement | None = None) -> Base:
    bench = variant.bench
    with tempfile.TemporaryDirectory() as scratch:
        if not bench.tiny:
            save_tiny(build_tiny(bench.shapes, bench.seed), bench.shapes, Path(scratch))
        folder = bench.tiny or Path(scratch)
        base = load_base(folder, head=head, remote_code=bench.remote_code, placement=placement)
    # Norms and biases start at 0 or 1, where a kernel that was given the wrong one would pass.
    generator = torch.Generator().manual_seed(bench.seed)
    for parameter in base.backbone.parameters():
        if parameter.ndim == 1:
            parameter.data = parameter + _NOISE * torch.randn(
                len(parameter), generator=generator
            ).to(parameter)
    return base.place(variant.device, variant.precision)


def require_targets(bench: Bench) -> None:
    """Before any gate runs, so that a misspelt target costs seconds."""
    if bench.training.targets:
        on_cpu = evolve(bench, runtime=evolve(bench.runtime, device="cpu"))
        lora_targets(tiny_base(Variant(on_cpu, "torch", "bf16")), bench.training.targets)


def adapted_model(
    variant: Variant, dropout: float = 0.0, base: Base | None = None, *, generates: bool = True
) -> ModelWithHead:
    """With three heads; or, given a `base` with its output layer, with that if it `generates`."""
    has_output_layer, base = generates and base is not None, base or tiny_base(variant)
    torch.manual_seed(variant.bench.seed)
    head = NextToken.on(base.model) if has_output_layer else Heads.on(base.model, CLASSES)
    targets, rslora = variant.bench.training.targets, variant.bench.training.rslora
    model = add_lora(
        base, head, rank=RANK, alpha=ALPHA[rslora], dropout=dropout, targets=targets, rslora=rslora
    )
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            if "lora_B" in name:  # PEFT starts B at zero, which leaves A without a gradient
                parameter.copy_(_B_DEVIATION * torch.randn(parameter.shape))
    return model


def make_optimizer(variant: Variant, model: ModelWithHead, lr: float) -> Optimizer:
    return Optimizer(model, lr, *optimizer_settings(variant))


def optimizer_settings(variant: Variant) -> tuple[float, float | None]:
    """The weight decay and the largest gradient norm, for the kind of optimizer that will train."""
    training = variant.bench.training
    return _WEIGHT_DECAY if training.decays else 0.0, _MAX_GRAD_NORM if training.clips else None


def draw_rows(*lengths: int) -> list[Row]:
    return [
        Row(
            torch.randint(1, TINY_VOCABULARY, (length,)).tolist(),
            {
                head: MISSING if (index, head) in _MISSING else int(torch.randint(count, ()))
                for head, count in CLASSES.items()
            },
        )
        for index, length in enumerate(lengths)
    ]


@contextmanager
def bound_kernels(
    variant: Variant, chosen: Mapping[str, str] | None = None, *, backward: bool = True
) -> Iterator[Usage]:
    """The back end `fused` is fla's, with the fused LoRA layer in place of PEFT's."""
    use, delta = ("fla", "fused") if variant.backend == "fused" else (variant.backend, "peft")
    family = variant.bench.family
    if chosen is None:
        chosen = family.backends(use, variant.device, variant.precision, delta)
    arithmetic = portable_arithmetic(enabled=PORTABLE in chosen.values(), native_float64=True)
    with arithmetic, family.bind(chosen, variant.device) as usage:
        yield usage
    usage.require_ran(backward=backward)


@contextmanager
def as_shipped(model: ModelWithHead, family: ModelFamily) -> Iterator[None]:
    """With PEFT's own way of adapting routed experts, too."""
    for layer in routed_layers(model).values():
        del vars(layer)["forward"]
    try:
        with family.as_shipped(model.backbone):
            yield
    finally:
        keep_unmerged(model)


def all_logits(model: ModelWithHead, rows: Sequence[Row], *, packed: bool = False) -> Tensor:
    batch = collate(rows, next(model.parameters()).device, packed=packed)
    return torch.cat(list(model(batch.tokens, batch.places, batch.packing).values()), dim=1)


def count_factors(model: ModelWithHead) -> int:
    """They come first in the gradient; the heads' share would swamp them."""
    return sum(tensor.numel() for name, tensor in model.named_parameters() if "lora_" in name)


def same_bits(pairs: Mapping[str, tuple[Tensor, Tensor]], run: str) -> Report:
    """The second of each pair comes from `run`."""
    return Report(
        bit_difference(name, one.cpu(), other.cpu(), run)
        if one.isfinite().all() and one.any()
        else fault(name, "they are not finite, or all zero")
        for name, (one, other) in pairs.items()
    )
