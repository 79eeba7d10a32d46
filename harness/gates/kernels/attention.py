"""Grouped-query flash attention: alone against float64, and in a decoder against composed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant
from harness.gates.engine.report import Figure, Report
from harness.gates.kernels.attention_forms import FORMS, Form, check_form, workload
from harness.gates.parity import check_parity
from harness.gates.repeat import bit_difference, observe
from harness.kernels import attention, references
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.portable import PORTABLE

_VOCABULARY, _HEADS, _KV_HEADS, _HEAD_SIZE = 256, 8, 2, 32
_WIDTH, _LAYERS = _HEADS * _HEAD_SIZE, 2
_AXES = dict.fromkeys(("q", "k", "v", "output"), "bht.")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(_WIDTH, 1e-6), nn.RMSNorm(_WIDTH, 1e-6)
        self.q_proj = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.k_proj = nn.Linear(_WIDTH, _KV_HEADS * _HEAD_SIZE, bias=False)
        self.v_proj = nn.Linear(_WIDTH, _KV_HEADS * _HEAD_SIZE, bias=False)
        self.o_proj = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))

    def forward(self, x: Tensor, attend: Function) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = x + self.o_proj(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class _Decoder(nn.Module):
    """Its attention can be swapped. The temperature scales the logits, and no loss or gradient."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def logits_loss_and_gradients(self, tokens: Tensor, attend: Function) -> dict[str, Tensor]:
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, attend)
        logits = self.head(self.norm(x)) * self.temperature
        scores = logits.flatten(0, 1).float() / self.temperature
        loss = nn.functional.cross_entropy(scores, tokens[:, 1:].flatten())
        parameters = dict(self.named_parameters())
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        return {"logits": logits.detach(), "loss": loss.detach()} | {
            f"d{name}": gradient for name, gradient in zip(parameters, gradients, strict=True)
        }


def _variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    """Flash attention, and whatever a model may use in its place on this device."""
    used = [
        (attention.attention_backend(use, device, precision, may_fuse=True), precision)
        for use in wanted
        for precision in ("fp32", "bf16")
    ]
    flash = [] if PORTABLE in wanted else [("flash", "fp32"), ("flash", "bf16")]
    return list(dict.fromkeys(flash + used))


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
        packed = {"packed": Form((3, 150, 1, 64, 20)), "packed-length-1": Form((1, 1, 1))}
        alone |= {name: partial(check_form, form) for name, form in (packed | FORMS).items()}
    if variant.backend == "fused" and variant.device == "cuda":
        alone["packed-many-tiles"] = partial(check_form, Form((700, 3, 321)))
    if variant.backend == PORTABLE:
        alone["outliers"] = _check_outliers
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
        attention.attention(variant.backend),
        references.causal_attention,
        {name: relayout(tensor, layout) for name, tensor in inputs.items()},
        baseline=attention.composed_attention if variant.backend != "composed" else None,
        axes=_AXES,
        gradient_layouts=[layout],
        # The softmax of one score is 1, whatever the query and the key.
        zero=("dq", "dk") if length == 1 else (),
    )


def _check_outliers(variant: Variant) -> Report:
    """A grid follows the largest value, which must not cost the earlier tokens their bits."""
    inputs = _draw(variant, 100)
    inputs["v"][:, :, 70:] *= 4096
    kernel, baseline = attention.attention(variant.backend), attention.composed_attention
    return check_parity(kernel, references.causal_attention, inputs, baseline=baseline, axes=_AXES)


def _check_decoder(variant: Variant, length: int) -> Report:
    # Near zero, FP32's bound allows a logit 1e-7, which two right sums of size 1 do not meet.
    temperature = 1 / 16 if variant.precision == "fp32" else 1.0
    model = _Decoder(temperature).to(variant.device, variant.dtype)
    tokens = torch.randint(_VOCABULARY, (2, length + 1)).to(variant.device)
    found = model.logits_loss_and_gradients(tokens, attention.flash_attention)
    expected = model.logits_loss_and_gradients(tokens, attention.composed_attention)
    judge = _fp32_figures if variant.precision == "fp32" else _bf16_figures
    figures = [
        figure for name in expected for figure in judge(name, found[name].double(), expected[name])
    ]
    for name, gradient in found.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            extra = abs(len(gradient) - _KV_HEADS * _HEAD_SIZE)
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

    shape = (2, _HEADS, 150, _HEAD_SIZE)
    inputs = {name: variant.put(torch.randn(shape)) for name in "qkv"}
    grouped, plain = (
        observe(Workload(function, inputs)).tensors
        for function in (attention.flash_attention, multi_head)
    )
    return Report(
        bit_difference(name, grouped[name], plain[name], "multi-head attention") for name in plain
    )


def _workload(variant: Variant) -> Workload:
    length = 1000 if variant.device == "cuda" else 150
    return Workload(attention.attention(variant.backend), _draw(variant, length))


def _repeat(variant: Variant) -> RepeatCases:
    if (variant.device, variant.precision) != ("cuda", "bf16"):
        return {"past-boundary": _workload}
    packed = {"packed": Form((1000, 3, 700)), "window-packed": Form((1000, 3, 700), window=300)}
    return {"past-boundary": _workload} | {name: partial(workload, x) for name, x in packed.items()}


GATE = Gate("attention", _variants, _cases, _repeat, triton={"fused": FUSED_EVIDENCE["attention"]})
