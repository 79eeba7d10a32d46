"""The faults planted in the kernels and bindings of the families beyond dense Qwen3.5."""

from typing import Any
from unittest.mock import patch

import torch
from attrs import evolve
from torch import Tensor

from benchmarks.faults.planting import (
    Function,
    Misbehaviour,
    Site,
    groups_by_remainder,
    read_as_contiguous,
    rounded,
    scaled,
    with_gradient,
    with_options,
    wrong_gradient,
    wrong_input,
    wrong_output,
)
from harness.kernels import experts, mamba2
from harness.kernels.packing import Packing
from harness.models.families import PRESETS, family_of

QKV = ("q", "k", "v")
KDA = Site("fla.ops.kda", "chunk_kda", "kda", "fla")
ROUTE = Site("harness.kernels.routing", "route", "routing", "torch", ("logits", "top_k"))
CHOOSE = Site("harness.kernels.routing", "choose", "routing", "torch")
_FUSED = "harness.kernels.ops.experts_fused"
EXPERT_SUM = Site(_FUSED, "weighted_sum", "experts", "fused", ("rows", "places", "weights"))
EXPERT_PRODUCT = Site(_FUSED, "frozen_product", "experts", "fused", ("rows", "weight", "ends"))
EXPERT_DELTA = Site(_FUSED, "delta", "experts", "fused")
GROUPED = Site("harness.kernels.experts", "grouped", "experts", "fused")
SCAN = Site("fla.ops.simple_gla", "fused_chunk_simple_gla", "ssd", "fla", QKV)
TORCH_SCAN = Site("harness.kernels.mamba2", "chunked_ssd", "ssd", "torch", ("x", "dt", *"BCAD"))
GATED_NORM = Site(
    "fla.modules.norm.layernorm_gated", "rmsnorm_fn", "gated_norm", "fla", ("x", "weight", "bias")
)
SHORT_CONV = Site(
    "fla.modules.causal_conv1d", "causal_conv1d", "gated_conv", "fla", ("x", "weight", "bias")
)
WINDOW = Site(
    "harness.kernels.attention", "flash_attention", "attention", "flash", QKV, cases="*/window*"
)
LATENT = evolve(WINDOW, cases="*/narrow-values*")
PADDING = Site("harness.kernels.attention", "pad", "attention", "flash", cases=LATENT.cases)
CAPPED = Site(
    "harness.kernels.ops.attention_fused", "fused_attention", "capped_attention", "fused", QKV
)
_SPARSE = "harness.kernels.sparse_attention"
SPARSE = Site(_SPARSE, "sparse_attention", "sparse_attention", "torch")
RANKING = Site(_SPARSE, "rank_blocks", "sparse_attention", "torch")
KIMI, GENERIC = "kimi-linear-48b-a3b", "lfm2-1.2b+generic"


def _in_model(preset: str, module: str, function: str, cases: str = "*") -> Site:
    return Site(module, function, "model", "torch", preset=preset, cases=cases)


def _bound(preset: str, method: str, cases: str = "*") -> Site:
    return _in_model(preset, "harness.kernels.bound", f"Bound.{method}", cases)


def _indexer(cases: str) -> Site:
    return _in_model("qwen4", "harness.models.families.qwen4", "_score_blocks", cases)


def _rows_run_together_in(leaking: str) -> Misbehaviour:
    def misbehave(healthy: Function, bound: Any, kernel: str, given: Any) -> Any:
        backend, cache, packing = healthy(bound, kernel, given)
        if packing and kernel == leaking:
            packing = Packing.of([sum(packing.lengths)], "cpu")
        return backend, cache, packing

    return misbehave


def _leaks() -> list[tuple[str, Site, Misbehaviour]]:
    """In each family, in each kernel that carries something from token to token."""
    by_token = ("routing", "experts", "gated_norm")
    return [
        (
            f"{preset}: {kernel} runs packed rows together",
            _bound(preset, "_begin", "*/leak"),
            _rows_run_together_in(kernel),
        )
        for preset, values in PRESETS.items()
        for kernel in family_of(values).backends("torch", "cpu", "fp32")
        if kernel not in by_token and preset != "qwen3.5-0.8b"
    ]


def _faint_leak(healthy: Function, *arguments: Any, **given: Any) -> Tensor:
    """Too small for any tolerance."""
    y = healthy(*arguments, **given)
    return y + 1e-6 * y.roll(1, dims=1) if given.get("packing") else y


def _last_of_a_tie(healthy: Function, merit: Tensor, count: int) -> Tensor:
    return merit.shape[-1] - 1 - healthy(merit.flip(-1), count)


def _bias_in_the_weights(healthy: Function, **given: Any) -> Any:
    weights, chosen = healthy(**given)
    bias = given.get("bias")
    return weights if bias is None else weights + 1e-3 * bias[chosen], chosen


def _first_end_late(ends: Tensor) -> Tensor:
    return torch.cat([(ends[:1] + 1).minimum(ends[1:2]), ends[1:]])


def _any_order(healthy: Function, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """As atomics would add them."""
    order = torch.tensor(sorted(range(places.shape[1]), key=lambda slot: hash(str(slot))))
    return healthy(rows, places[:, order].contiguous(), weights[:, order])


def _state_lost_between_chunks(healthy: Function, A: Tensor, D: Tensor, **given: Any) -> Any:
    narrow = {"narrow": given.pop("narrow")} if "narrow" in given else {}
    chunks = zip(*(x.split(64, dim=1) for x in given.values()), strict=True)
    results = [healthy(*chunk, A, D, **narrow) for chunk in chunks]
    return torch.cat([y for y, _ in results], dim=1), results[-1][1]


def _norm_in_pytorch(_: Function, x: Tensor, weight: Tensor, z: Tensor, **given: Any) -> Tensor:
    sizes = (given["eps"], given["group_size"], given["norm_before_gate"])
    return mamba2.composed_gated_norm(x, z, weight, *sizes)


def _cap_without_gradient(healthy: Function, q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Any:
    capped, uncapped = healthy(q, k, v, **given), healthy(q, k, v, **given | {"cap": 1e4})
    return capped.detach() + (uncapped - uncapped.detach())


def _scaled_by_the_values_size(healthy: Function, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return healthy(q * (q.shape[-1] / int(v.any(2).any(1).any(0).sum())) ** 0.5, k, v)


def _wrong_backward(healthy: Function, x: Tensor, *rest: Any, **given: Any) -> Tensor:
    """In float64 too, so that only finite differences can tell."""
    return healthy(with_gradient(x, scaled(1.005)), *rest, **given)


def _backward_in_fp16(healthy: Function, x: Tensor, *rest: Any, **given: Any) -> Tensor:
    """In FP32 alone, so that only float64 can tell."""
    if x.dtype == torch.float32:
        x = with_gradient(x, lambda gradient: (gradient * 1e-3).half().float() * 1e3)
    return healthy(x, *rest, **given)


def _without_bias(healthy: Function, *arguments: Any, bias: Tensor, **rule: Any) -> Any:
    return healthy(*arguments, bias=torch.zeros_like(bias), **rule)


def _keys_unturned(healthy: Function, indexer: Any, queries: Tensor, keys: Tensor) -> Tensor:
    """Each key has its angles after it, and gets those of the first token."""
    keys = keys.clone()
    keys[..., indexer.index_head_dim :] = keys[:, :1, :, indexer.index_head_dim :].clone()
    return healthy(indexer, queries, keys)


def _wrong_in_a_step(healthy: Function, indexer: Any, queries: Tensor, keys: Tensor) -> Tensor:
    return healthy(indexer, queries, keys) * (-1 if queries.shape[1] == 1 else 1)


def _weight_read_directly(healthy: Function, layer: Any, *arguments: Any) -> Tensor:
    with patch.dict(layer._modules, out_proj=getattr(layer.out_proj, "base_layer", layer.out_proj)):
        return healthy(layer, *arguments)


BY_KIND: dict[str, list[tuple[str, Site, Misbehaviour]]] = {
    "one gradient wrong": [
        ("KDA: dg of one channel 0.5% off", KDA, wrong_gradient("g", scaled(1.005, 3, 1))),
        ("routing: dlogits 0.1% too large", ROUTE, wrong_gradient("logits", scaled(1.001))),
        ("experts: no gradient for the weights", EXPERT_SUM, wrong_input("weights", Tensor.detach)),
        (
            "experts: dx of one row 0.5% off",
            EXPERT_PRODUCT,
            wrong_gradient("rows", scaled(1.005, 0)),
        ),
        ("SSD: the decay's gradient 0.5% too large", SCAN, wrong_gradient("g", scaled(1.005))),
        ("SSD: dB of one head 0.5% off", SCAN, wrong_gradient("k", scaled(1.005, 2, 1))),
        ("gated norm: dgate 0.1% too large", GATED_NORM, wrong_gradient("z", scaled(1.001))),
        ("short conv: dx 0.1% too large", SHORT_CONV, wrong_gradient("x", scaled(1.001))),
        ("window: dk 1% off at position 40", WINDOW, wrong_gradient("k", scaled(1.01, 2, 40))),
        ("latent: dv 0.1% too large", LATENT, wrong_gradient("v", scaled(1.001))),
        (
            "latent: no dk for a channel past the values'",
            LATENT,
            wrong_gradient("k", scaled(0.0, 3, 200)),
        ),
        ("cap: left out of the backward", CAPPED, _cap_without_gradient),
        ("cap: dq 0.1% too large", CAPPED, wrong_gradient("q", scaled(1.001))),
        ("sparse: dv 0.1% too large", SPARSE, wrong_gradient("v", scaled(1.001))),
        (
            "generic: the conv's backward 0.5% too large",
            _in_model(GENERIC, "torch.nn.functional", "conv1d", "*/gradient-parity/*"),
            _wrong_backward,
        ),
    ],
    "strides assumed": [
        (
            "gated norm: the gate read as contiguous",
            GATED_NORM,
            wrong_input("z", read_as_contiguous),
        ),
        (
            "experts: dy read as contiguous",
            EXPERT_SUM,
            wrong_output(lambda y: with_gradient(y, read_as_contiguous)),
        ),
    ],
    "last partial chunk, or a short row": [
        ("SSD: the state is lost between chunks", TORCH_SCAN, _state_lost_between_chunks),
    ],
    "heads in the wrong group": [
        ("SSD: group by remainder", TORCH_SCAN, groups_by_remainder(2, "x", 2, "B", "C")),
        ("gated norm: one group for all channels", GATED_NORM, with_options(group_size=None)),
        (
            "experts: a row goes to the expert before",
            EXPERT_PRODUCT,
            wrong_input("ends", _first_end_late),
        ),
    ],
    "state leaks between packed rows": [
        ("SSD: boundaries ignored", SCAN, wrong_input("cu_seqlens", lambda x: x[[0, -1]])),
        (
            "short conv: boundaries ignored",
            SHORT_CONV,
            with_options(cu_seqlens=None, chunk_indices=None),
        ),
        ("cap: positions ignored", CAPPED, with_options(positions=None)),
        (
            "SSD: a millionth of the token before leaks in",
            _bound("falcon-h1-3b", "ssd", "*/packing/*"),
            _faint_leak,
        ),
        (
            "generic: packed rows are not unpacked",
            _in_model(GENERIC, "harness.kernels.packing", "Packing.by_rows", "*/leak"),
            lambda _, packing, function, *packed: function(*packed),
        ),
        *_leaks(),
    ],
    "lower precision inside": [
        ("SSD: decay rounded to BF16", SCAN, wrong_input("g", rounded(torch.bfloat16))),
        (
            "experts: weights rounded to BF16",
            EXPERT_SUM,
            wrong_input("weights", rounded(torch.bfloat16)),
        ),
        ("short conv: input rounded to FP16", SHORT_CONV, wrong_input("x", rounded(torch.float16))),
        (
            "generic: the conv's backward underflows in FP16",
            _in_model(GENERIC, "torch.nn.functional", "conv1d", "*/gradient-parity/*"),
            _backward_in_fp16,
        ),
    ],
    "silent fallback": [
        (
            "experts: PyTorch's loop computes them",
            GROUPED,
            lambda _, *arguments: experts.looped(*arguments),
        ),
        ("gated norm: PyTorch computes it", GATED_NORM, _norm_in_pytorch),
    ],
    "a wrong formula": [
        (
            "experts: LoRA's scale left out",
            EXPERT_DELTA,
            lambda delta, rows, factors, ends: delta(rows, evolve(factors, scale=1.0), ends),
        ),
        ("gated norm: always before the gate", GATED_NORM, with_options(norm_before_gate=True)),
        ("gated norm: another epsilon", GATED_NORM, with_options(eps=1e-6)),
        ("short conv: with SiLU, as Mamba's", SHORT_CONV, with_options(activation="silu")),
        ("short conv: taps reversed", SHORT_CONV, wrong_input("weight", lambda w: w.flip(1))),
        ("window: ignored", WINDOW, with_options(window=None)),
        ("window: one token too wide", WINDOW, wrong_input("window", lambda size: size + 1)),
        (
            "window: rounded up to whole tiles",
            WINDOW,
            wrong_input("window", lambda n: -(-n // 64) * 64),
        ),
        ("latent: scaled by the values' size", LATENT, _scaled_by_the_values_size),
        ("latent: values padded in front", PADDING, lambda pad, x, sides: pad(x, sides[::-1])),
        ("cap: ignored", CAPPED, with_options(cap=1e4)),
        ("cap: window one token too wide", CAPPED, wrong_input("window", lambda size: size + 1)),
    ],
    "a wrong choice of experts or blocks": [
        ("routing: a tie goes to the last expert", CHOOSE, _last_of_a_tie),
        ("routing: the bias goes into the weights", ROUTE, _bias_in_the_weights),
        ("routing: groups ignored", ROUTE, with_options(groups=1)),
        ("routing: always normalised", ROUTE, with_options(normalise=True)),
        (
            "sparse: a tie goes to the last block",
            RANKING,
            lambda rank, x, at: rank(x.flip(-1), at).flip(-1),
        ),
        ("sparse: one block over the budget", SPARSE, wrong_input("budget", lambda size: size + 4)),
        (
            "sparse: the scores of the token before",
            SPARSE,
            wrong_input("scores", lambda x: x.roll(1, 1)),
        ),
        (
            "the router is bound without its bias",
            _bound(KIMI, "route", "*/choices/*"),
            _without_bias,
        ),
        (
            "the indexer is bound with its keys unturned",
            _indexer("*/choices/*"),
            _keys_unturned,
        ),
        (
            "the indexer reads the neighbouring row",
            _indexer("*/leak"),
            lambda score, *given: score(*given).roll(1, 0),
        ),
        ("the indexer is wrong in a cached step", _indexer("*/choices/*"), _wrong_in_a_step),
    ],
    "the step or the binding wrong": [
        (
            "Mistral is bound without its window",
            _bound("mistral-7b", "attention"),
            with_options(sliding_window=None),
        ),
        (
            "Gemma 2 is bound without its cap",
            _bound("gemma-2-2b", "attention"),
            with_options(softcap=1e4),
        ),
        (
            "Gemma 2's logits are not capped",
            _in_model("gemma-2-2b", "harness.models.heads", "NextToken.__init__", "*/completion/*"),
            lambda make, head, layer, scale, cap: make(head, layer, scale),
        ),
        (
            "the mixer reads out_proj's weight, and skips its LoRA",
            _in_model(
                "granite-4.0-h-tiny", "harness.models.families.mamba2", "_mix", "*/lora-layers"
            ),
            _weight_read_directly,
        ),
    ],
    "a wrong cache in decoding": [
        (
            "a step sees past its window",
            _in_model("gemma-3-4b", "harness.kernels.cache", "Cache.attend", "*/decoding/*"),
            with_options(window=None),
        ),
        (
            "a prompt's padding decays Mamba's state",
            _in_model(
                "falcon-h1-3b", "harness.kernels.cache", "Cache._without_padding", "*/decoding/*"
            ),
            lambda _, cache, x: x,
        ),
    ],
    "races, or an autotuner's choice": [
        ("experts: summed in any order", EXPERT_SUM, _any_order),
    ],
}
