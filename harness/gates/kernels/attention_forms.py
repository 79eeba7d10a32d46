"""Attention in a window, with narrow values, with capped scores, and over chosen blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, Variant, each_backend, with_triton
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import attention, references, sparse_attention
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.packing import Packing
from harness.kernels.portable import PORTABLE

_AXES = dict.fromkeys(("q", "k", "v", "output"), "bth.")
_GEMMA_CAP = 50.0


@frozen
class Form:
    lengths: tuple[int, ...]
    """Several lengths are packed into one row."""
    window: int | None = None
    cap: float | None = None
    sharpness: float = 1.0
    narrow_values: bool = False
    layout: Layout = "dense"


_WINDOWS = {
    "window": Form((150,), window=40),
    "window-on-boundary": Form((150,), window=64),
    "window-one-short": Form((41,), window=40),
    "window-of-two": Form((20,), window=2),
    "window-packed": Form((3, 90, 1, 41, 40), window=40),
}
FORMS = _WINDOWS | {
    "narrow-values": Form((70,), narrow_values=True),
    "narrow-values-packed": Form((3, 70, 1), narrow_values=True),
}
"""Cases of the `attention` gate."""


def _draw(form: Form, variant: Variant) -> dict[str, Tensor]:
    shapes = variant.bench.shapes
    # It takes two groups to show a head in the wrong one.
    groups = max(shapes.num_key_value_heads, 2)
    heads = groups * shapes.num_attention_heads // shapes.num_key_value_heads
    steps, size = (1 if len(form.lengths) > 1 else 2, sum(form.lengths)), shapes.head_dim
    narrow = (shapes.v_head_dim or size // 2) if form.narrow_values else size
    drawn = {
        "q": form.sharpness * torch.randn(*steps, heads, size),
        "k": torch.randn(*steps, groups, size),
        "v": torch.randn(*steps, groups, narrow),
    }
    return {name: relayout(variant.put(x), form.layout) for name, x in drawn.items()}


def _options(form: Form) -> dict[str, Any]:
    return {name: value for name in ("window", "cap") if (value := getattr(form, name))}


def workload(form: Form, variant: Variant) -> Workload:
    kernel = attention.time_major_attention(variant.backend)
    if len(form.lengths) > 1:
        packing = Packing.of(form.lengths, variant.device)
        kernel = partial(attention.packed_attention(variant.backend), packing)
    return Workload(partial(kernel, **_options(form)), _draw(form, variant))


def check_form(form: Form, variant: Variant) -> Report:
    def row_by_row(attend: Function, **given: Tensor) -> Tensor:
        rows = zip(*(x.transpose(1, 2).split(form.lengths, 2) for x in given.values()), strict=True)
        return torch.cat([attend(*row, **_options(form)) for row in rows], dim=2).transpose(1, 2)

    work, is_fast = workload(form, variant), variant.backend in ("flash", "fused", PORTABLE)
    return check_parity(
        work.function,
        partial(row_by_row, references.causal_attention),
        work.inputs,
        baseline=partial(row_by_row, attention.composed_attention) if is_fast else None,
        axes=_AXES,
        gradient_layouts=[form.layout],
        # The softmax of one score is 1, whatever the query and the key.
        zero=("dq", "dk") if max(form.lengths) == 1 else (),
    )


def _capped_cases(variant: Variant) -> ParityCases:
    cap = variant.bench.shapes.attn_logit_softcapping or _GEMMA_CAP
    forms = {
        "mild-scores": Form((70,), cap=cap),
        "sharp-scores": Form((70,), cap=cap, sharpness=8.0),
        "scores-past-the-cap": Form((70,), cap=1.5, sharpness=2.0),
        "under-tile": Form((9,), cap=cap),
        "non-contiguous": Form((20,), cap=1.5, layout="sliced"),
        "packed": Form((3, 1, 100), cap=1.5),
    } | {name: evolve(form, cap=1.5) for name, form in _WINDOWS.items()}
    return {name: partial(check_form, form) for name, form in forms.items()}


def _capped_workload(variant: Variant) -> Workload:
    lengths = (1000, 3, 700) if variant.device == "cuda" else (70, 3)
    return workload(Form(lengths, window=lengths[0] // 2, cap=1.5), variant)


def _capped_variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return each_backend(device, ["torch"]) + with_triton(device, wanted)


CAPPED_GATE = Gate(
    "capped_attention",
    _capped_variants,
    _capped_cases,
    repeat=lambda _: {"window-packed": _capped_workload},
    triton={"fused": FUSED_EVIDENCE["capped_attention"]},
)


def _draw_sparse(variant: Variant, length: int, levels: int, block_size: int = 4) -> dict[str, Any]:
    """The scores are whole numbers, so that two are equal or far apart."""
    inputs = {name: x.requires_grad_() for name, x in _draw(Form((length,)), variant).items()}
    scores = torch.randint(levels, (2, length, -(-length // block_size)))
    return inputs | {
        "scores": variant.put(scores, wide=True),
        "block_size": block_size,
        "budget": 24,
    }


def _check_sparse(length: int, levels: int, block_size: int, variant: Variant) -> Report:
    return check_parity(
        sparse_attention.sparse_attention,
        references.sparse_attention,
        _draw_sparse(variant, length, levels, block_size),
        baseline=references.sparse_attention,  # no recurrence, so it serves in BF16 too
        axes=_AXES,
    )


SPARSE_GATE = Gate(
    "sparse_attention",
    lambda device, _wanted: each_backend(device, ["torch"]),
    parity=lambda _: {
        "past-budget": partial(_check_sparse, 70, 10_000, 4),
        "ties": partial(_check_sparse, 70, 3, 4),
        "under-budget": partial(_check_sparse, 22, 10_000, 4),
        "under-block": partial(_check_sparse, 11, 10_000, 12),
        "blocks-of-three": partial(_check_sparse, 45, 10_000, 3),
    },
    repeat=lambda _: {
        "ties": lambda v: Workload(sparse_attention.sparse_attention, _draw_sparse(v, 300, 3))
    },
)
