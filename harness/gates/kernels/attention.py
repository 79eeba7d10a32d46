"""Grouped-query flash attention: alone against float64, and in a decoder against composed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant
from harness.gates.engine.report import Figure, Report
from harness.gates.kernels import decoder
from harness.gates.parity import check_parity
from harness.gates.repeat import bit_difference, observe
from harness.kernels import backends, references
from harness.kernels.packing import Packing

_AXES = dict.fromkeys(("q", "k", "v", "output"), "bht.")


def _variants(device: str, _wanted: Sequence[str]) -> list[tuple[str, str]]:
    # Flash attention refuses FP32 on CUDA, where the model then uses the composed form.
    composed = [("composed", "fp32")] if device == "cuda" else []
    return [("flash", "fp32"), ("flash", "bf16"), *composed]


def _cases(variant: Variant) -> ParityCases:
    alone: dict[str, Callable[[Variant], Report]] = {
        "length-1": partial(_check_alone, length=1),
        "under-tile": partial(_check_alone, length=40),
        "on-boundary": partial(_check_alone, length=128),
        "past-boundary": partial(_check_alone, length=150),
        "sharp-scores": partial(_check_alone, length=70, sharpness=4.0),
        "non-contiguous": partial(_check_alone, length=70, layout="sliced"),
        "time-major": partial(_check_alone, length=70, time_major=True),
    }
    if (variant.device, variant.backend, variant.precision) != ("cuda", "flash", "fp32"):
        alone["packed"] = partial(_check_packed, lengths=(3, 150, 1, 64, 20))
        alone["packed-length-1"] = partial(_check_packed, lengths=(1, 1, 1))
    if variant.backend != "flash":
        return alone
    return {
        "decoder-40": partial(_check_decoder, length=40),
        "decoder-150": partial(_check_decoder, length=150),
        "one-head-a-group": _check_against_multi_head,
        **alone,
    }


def _draw(variant: Variant, length: int, sharpness: float = 1.0) -> dict[str, Tensor]:
    shapes = variant.bench.shapes
    # It takes two groups to show a head in the wrong one.
    groups = max(shapes.num_key_value_heads, 2)
    heads = groups * shapes.num_attention_heads // shapes.num_key_value_heads
    return {
        "q": variant.put(sharpness * torch.randn(2, heads, length, shapes.head_dim)),
        "k": variant.put(torch.randn(2, groups, length, shapes.head_dim)),
        "v": variant.put(torch.randn(2, groups, length, shapes.head_dim)),
    }


def _check_alone(
    variant: Variant,
    length: int,
    sharpness: float = 1.0,
    layout: Layout = "dense",
    time_major: bool = False,
) -> Report:
    inputs = _draw(variant, length, sharpness)
    if time_major:  # as a model's projections leave them
        inputs = {
            name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in inputs.items()
        }
    return check_parity(
        backends.attention(variant.backend),
        references.causal_attention,
        {name: relayout(tensor, layout) for name, tensor in inputs.items()},
        baseline=backends.composed_attention if variant.backend == "flash" else None,
        axes=_AXES,
        gradient_layouts=[layout],
        # The softmax of one score is 1, whatever the query and the key.
        zero=("dq", "dk") if length == 1 else (),
    )


def _packed(variant: Variant, lengths: tuple[int, ...]) -> tuple[Function, dict[str, Tensor]]:
    drawn = _draw(variant, sum(lengths))
    attend = backends.packed_attention(variant.backend)
    inputs = {name: x[:1].transpose(1, 2).contiguous() for name, x in drawn.items()}
    return partial(attend, Packing.of(lengths, variant.device)), inputs


def _check_packed(variant: Variant, lengths: tuple[int, ...]) -> Report:
    def row_by_row(attend: Function, **given: Tensor) -> Tensor:
        rows = zip(*(x.transpose(1, 2).split(lengths, 2) for x in given.values()), strict=True)
        return torch.cat([attend(*row) for row in rows], dim=2).transpose(1, 2)

    kernel, inputs = _packed(variant, lengths)
    is_flash = variant.backend == "flash"
    return check_parity(
        kernel,
        partial(row_by_row, references.causal_attention),
        inputs,
        baseline=partial(row_by_row, backends.composed_attention) if is_flash else None,
        axes=dict.fromkeys(_AXES, "bth."),
        zero=("dq", "dk") if max(lengths) == 1 else (),
    )


def _check_decoder(variant: Variant, length: int) -> Report:
    # Near zero, FP32's bound allows a logit 1e-7, which two right sums of size 1 do not meet.
    temperature = 1 / 16 if variant.precision == "fp32" else 1.0
    model = decoder.Decoder(temperature).to(variant.device, variant.dtype)
    tokens = torch.randint(decoder.VOCABULARY, (2, length + 1)).to(variant.device)
    found = model.logits_loss_and_gradients(tokens, backends.flash_attention)
    expected = model.logits_loss_and_gradients(tokens, backends.composed_attention)
    judge = _fp32_figures if variant.precision == "fp32" else _bf16_figures
    figures = [
        figure for name in expected for figure in judge(name, found[name].double(), expected[name])
    ]
    for name, gradient in found.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            extra = abs(len(gradient) - decoder.KV_HEADS * decoder.HEAD_SIZE)
            figures.append(Figure(name, "rows beyond the KV heads' width", extra, 0))
    return Report(figures)


def _element_errors(found: Tensor, expected: Tensor, floor: float) -> Tensor:
    errors = (found - expected).abs() / expected.double().abs().clamp(min=floor)
    return errors.flatten() if expected.any() else torch.tensor([torch.nan])


def _fp32_figures(name: str, found: Tensor, expected: Tensor) -> Iterator[Figure]:
    floor, bound = (1e-4, 1e-3) if name in ("logits", "loss") else (1e-3, 2e-4)
    yield Figure(name, "worst element", float(_element_errors(found, expected, floor).max()), bound)


def _bf16_figures(name: str, found: Tensor, expected: Tensor) -> Iterator[Figure]:
    if name == "loss":
        yield Figure(name, "error", float(_element_errors(found, expected, 1e-4).max()), 2e-2)
    elif name == "logits":
        errors = _element_errors(found, expected, 1.0).cpu()
        yield Figure(name, "mean error", float(errors.mean()), 1e-2)
        yield Figure(name, "99th percentile", float(errors.quantile(0.99)), 5e-2)
    else:
        error = (found - expected).abs().mean() / expected.abs().max()
        yield Figure(name, "mean error over the largest value", float(error), 1e-2)


def _check_against_multi_head(variant: Variant) -> Report:
    """With one query head a group, grouping must change nothing."""

    def multi_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=True)

    shape = (2, decoder.HEADS, 150, decoder.HEAD_SIZE)
    inputs = {name: variant.put(torch.randn(shape)) for name in "qkv"}
    grouped, plain = (
        observe(Workload(function, inputs)).tensors
        for function in (backends.flash_attention, multi_head)
    )
    return Report(
        bit_difference(name, grouped[name], plain[name], "multi-head attention") for name in plain
    )


def _workload(variant: Variant) -> Workload:
    length = 1000 if variant.device == "cuda" else 150
    return Workload(backends.attention(variant.backend), _draw(variant, length))


def _repeat(variant: Variant) -> RepeatCases:
    if (variant.device, variant.precision) != ("cuda", "bf16"):
        return {"past-boundary": _workload}
    return {"past-boundary": _workload, "packed": lambda v: Workload(*_packed(v, (1000, 3, 700)))}


GATE = Gate("attention", _variants, parity=_cases, repeat=_repeat)
