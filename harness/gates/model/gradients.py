"""The gates on the whole tiny model, with PEFT's LoRA and the real training step."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from harness.data.batches import collate
from harness.data.rows import Row
from harness.gates.engine.gate import Gate, ParityCases, Variant, each_backend
from harness.gates.engine.report import Figure, Report, fault, largest_difference
from harness.gates.model.rows import completion_loss, packing, recomputing
from harness.gates.model.scored import same_as_scored
from harness.gates.model.setup import (
    BOUNDS,
    CLASSES,
    adapted_model,
    all_logits,
    bound_kernels,
    draw_rows,
    tiny_base,
)
from harness.gates.model.step import against_formulas, training_steps
from harness.gates.repeat import bit_difference
from harness.identity.note import Note
from harness.models.heads import ModelWithHead
from harness.training.lora import load_adapter, save_adapter, trainable
from harness.training.step import loss_and_gradient

_NEGLIGIBLE = 1e-6


def gradient_parity(variant: Variant, *, stepwise: bool = False) -> Report:
    """The bound kernels against transformers' own PyTorch path, or the step-by-step references."""
    model, rows, bounds = (
        adapted_model(variant),
        draw_rows(37, 64, 9, 120),
        BOUNDS[variant.precision],
    )
    family = variant.bench.family
    slow = {"attention": "composed"} | dict.fromkeys(family.kernels("torch"), "stepwise")
    with bound_kernels(variant):
        logits, gradients = _logits_and_gradients(model, [rows])
    with bound_kernels(variant, slow) if stepwise else family.as_shipped(model.backbone):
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
    model, rows = adapted_model(variant), draw_rows(71, 23, 5)
    with bound_kernels(variant, backward=False), torch.no_grad():
        alone, padded = all_logits(model, rows[1:2])[0], all_logits(model, rows)[1]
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
    model, rows, bounds = (
        adapted_model(variant),
        draw_rows(30, 31, 60, 12),
        BOUNDS[variant.precision],
    )
    with bound_kernels(variant):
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
    model, rows = adapted_model(variant), draw_rows(37, 9)
    with tempfile.TemporaryDirectory() as folder:
        base = tiny_base(variant, head=True)
        save_adapter(model, Path(folder), Note(root=base.root))
        try:
            loaded = load_adapter(base, Path(folder), CLASSES)
        except RuntimeError as error:
            return Report([fault("adapter", " ".join(str(error).split()))])
    with bound_kernels(variant, backward=False), torch.no_grad():
        before, after = all_logits(model, rows).cpu(), all_logits(loaded, rows).cpu()
    if not before.isfinite().all() or not before.any():
        return Report([fault("logits", "they are not finite, or all zero")])
    return Report([bit_difference("logits", before, after, "the loaded adapter")])


def _logits_and_gradients(
    model: ModelWithHead, parts: Sequence[Sequence[Row]]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The LoRA gradients only: those of the heads would swamp them."""
    seen: list[Tensor] = []
    with model.heads.register_forward_hook(
        lambda *call: seen.append(torch.cat([*call[2].values()], 1))
    ):
        _, gradient = loss_and_gradient(model, parts)
    tensors = trainable(model)
    pieces = gradient.double().split([tensor.numel() for tensor in tensors.values()])
    return torch.cat(seen), {
        name.removeprefix("backbone.base_model.model.").replace(".default.weight", ""): piece
        for name, piece in zip(tensors, pieces, strict=True)
        if "lora_" in name
    }


def _cosine_gap(found: Tensor, expected: Tensor) -> float:
    return abs(1 - float(found @ expected / (found.norm() * expected.norm())))


def _gradient_cases(variant: Variant) -> ParityCases:
    stepwise = {"against-references": partial(gradient_parity, stepwise=True)}
    return {"against-transformers": gradient_parity} | (
        stepwise if variant.backend == "torch" else {}
    )


def _completion_cases(variant: Variant) -> ParityCases:
    return {"against-transformers": completion_loss} if variant.bench.output_layer else {}


def _scored_cases(variant: Variant) -> ParityCases:
    kinds = {"heads": False} | ({"output-layer": True} if variant.bench.output_layer else {})
    return {name: partial(same_as_scored, generates=kind) for name, kind in kinds.items()}


def _fused(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return [("fused", "bf16")] if device == "cuda" and "fla" in wanted else []


def _all(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return each_backend(device, wanted) + _fused(device, wanted)


def _those_that_train(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    """On a CPU only the PyTorch path trains, so of fla only the gradients go through the model."""
    return _all(device, ["torch"] if device == "cpu" else wanted)


# `bound_kernels` proves the launches, for whichever kernels the family has.
_model_gate = partial(Gate, variants=_those_that_train, triton={"fla": (), "fused": ()})
MODEL_GATES = (
    _model_gate("gradient-parity", variants=_all, parity=_gradient_cases),
    _model_gate("padding", parity=lambda _: {"padding": padding}),
    _model_gate("loss-split", parity=lambda _: {"loss-split": loss_split}),
    _model_gate("packing", parity=lambda _: {"packing": packing}),
    _model_gate("recompute", parity=lambda _: {"recompute": recomputing}),
    _model_gate("completion", parity=_completion_cases),
    _model_gate("save-load", parity=lambda _: {"save-load": save_and_load}),
    _model_gate("scored", variants=_fused, parity=_scored_cases),
    _model_gate(
        "training",
        parity=lambda _: {"two-steps": against_formulas},
        repeat=lambda _: {"three-steps": training_steps},
    ),
)
