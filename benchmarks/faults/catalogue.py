"""Every planted fault. Those of the other families than dense Qwen3.5 are in `families`."""

import json
import random
import secrets
from typing import Any
from unittest.mock import patch

import torch
from attrs import evolve
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.faults import families
from benchmarks.faults.families import KDA, QKV
from benchmarks.faults.planting import (
    Fault,
    Function,
    Misbehaviour,
    Site,
    groups_by_remainder,
    one_ulp_up,
    read_as_contiguous,
    rounded,
    scaled,
    with_gradient,
    with_options,
    wrong_gradient,
    wrong_input,
    wrong_output,
)
from harness.kernels import references
from harness.kernels.chunked_rule import chunked_delta_rule
from harness.kernels.packing import Packing
from harness.training.config import GatedTraining

GDN = Site("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", "gdn", "fla", QKV)
CONV = Site("fla.modules.causal_conv1d", "causal_conv1d", "conv", "fla", ("x", "weight"))
FLASH = Site("harness.kernels.attention", "flash_attention", "attention", "flash", QKV)
SDPA = Site("harness.kernels.attention", "scaled_dot_product_attention", "attention", "flash", QKV)
MAMBA = Site("harness.kernels.mamba3", "forward", "mamba3", "torch")
TORCH_GDN = Site("harness.kernels.backends", "gdn", "model", "torch")
POOLING = Site("harness.models.heads", "pick", "model", "torch")
LOSS = Site("harness.models.heads", "summed_loss", "model", "torch")
OPTIMIZER = Site("harness.gates.model.setup", "Optimizer", "model", "torch")
CONTROLS = GatedTraining(("down_proj",), rslora=True, decays=True, clips=False)
"""None is at its default, and the one target is the furthest from its layer's kernels."""
SET_OPTIMIZER = evolve(OPTIMIZER, training=CONTROLS)
TARGETS = Site("harness.gates.model.setup", "add_lora", "model", "torch", training=CONTROLS)
NORM = Site("harness.kernels.ops.pointwise", "norm", "norm", "fused")
GLU = Site("harness.kernels.ops.pointwise", "glu", "glu", "fused")
SPLIT_CONV = Site(
    "harness.kernels.ops.conv_fused",
    "split_conv",
    "conv",
    "fused",
    ("x", "weight", "widths", "positions"),
)
LORA = Site("harness.kernels.ops.lora", "adapted_linear", "lora", "fused")
JOINED = Site("harness.kernels.ops.lora", "join_backward", "lora", "fused", ("results",))
GATED = Site("harness.kernels.ops.lora", "gated_linear", "lora", "fused", ("fill",))
RESIDUAL = Site("harness.kernels.ops.pointwise", "residual_norm", "norm", "fused")
FUSED_LOSS = Site("harness.kernels.ops.loss", "linear_cross_entropy", "lora", "fused")
PACKED_FACTORS = Site("harness.kernels.ops.delta_fused", "pack_in_one_launch", "lora", "fused")
PACKED_ATTENTION = Site("harness.kernels.attention", "packed_attention", "attention", "flash")
PACKING = Site("harness.kernels.bound", "by_rows", "model", "torch")
BATCHES = Site("harness.training.step", "collate", "model", "torch")
RECOMPUTE = Site("harness.training.recompute", "checkpoint", "model", "torch")
BUDGET = Site("harness.kernels.recomputing", "checkpoint", "model", "torch")
DROPOUT = Site("torch.nn.functional", "dropout", "model", "torch")
WIRING = Site("harness.models.families.qwen3_5.layers", "_attention", "model", "fla")
SAVING = Site("harness.gates.model.rows", "save_adapter", "model", "torch")
PREFILL = Site("harness.models.stepping", "prefill", "model", "torch")
CACHED_STEP = Site("harness.models.stepping", "step", "model", "torch")
STEP = Site("harness.gates.model.step", "train_step", "model", "torch")


def _torch_path_with_wrong_dv(healthy: Function, backend: str, device: str) -> Function:
    rule = healthy(backend, device)
    if backend != "torch":
        return rule
    return lambda q, k, v, *rest: rule(q, k, with_gradient(v, scaled(1.005)), *rest)


def _state_of_whole_chunks(healthy: Function, **arguments: Any) -> Any:
    output, state = healthy(**arguments)
    whole = output.shape[1] // 64 * 64
    if whole and "cu_seqlens" not in arguments:
        cut = {name: arguments[name][:, :whole] for name in (*QKV, "g", "beta")}
        state = healthy(**arguments | cut)[1]
    return output, state


def _short_rows_lose_dweight(healthy: Function, x: Tensor, weight: Tensor, **rest: Any) -> Any:
    short = x.shape[1] < weight.shape[1]
    return healthy(x, with_gradient(weight, scaled(0.0)) if short else weight, **rest)


def _last_keys_lose_dv(healthy: Function, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    in_whole_tiles = (torch.arange(v.shape[2]) < 128)[:, None]
    return healthy(q, k, with_gradient(v, lambda gradient: gradient * in_whole_tiles))


def _first_boundary_late(bounds: Tensor) -> Tensor:
    return bounds + (torch.arange(len(bounds)) == 1)


def _sum_into_fresh_memory(gradient: Tensor) -> Tensor:
    # Fresh memory is often zero, and a stale finite value would vanish here as well.
    return gradient + 0 * torch.empty_like(gradient)


def _in_pytorch(function: Function) -> Misbehaviour:
    def misbehave(_: Function, **arguments: Any) -> Any:
        arguments.pop("chunk_indices", None)  # a hint that only fla takes
        return function(**{name: x for name, x in arguments.items() if isinstance(x, Tensor)})

    return misbehave


def _backward_in_pytorch(healthy: Function, **arguments: Any) -> Any:
    with torch.no_grad():
        fast = healthy(**arguments)
    slow = _in_pytorch(references.causal_conv)(healthy, **arguments)
    return fast[0] + (slow[0] - slow[0].detach()), slow[1]


def _math_attention(healthy: Function, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return healthy(q, k, v, **options)


def _mean_of_micro_batch(healthy: Function, logits: Any, labels: Any, _counts: Any) -> Tensor:
    return healthy(logits, labels, {head: int((x >= 0).sum()) for head, x in labels.items()})


def _missing_as_first_class(healthy: Function, logits: Any, labels: Any, counts: Any) -> Tensor:
    return healthy(logits, {head: x.clamp(min=0) for head, x in labels.items()}, counts)


def _with_weight_decay(healthy: Function, *arguments: Any) -> Any:
    optimizer = healthy(*arguments)
    optimizer._adamw.param_groups[0]["weight_decay"] = 0.01
    return optimizer


def _biases_decay(healthy: Function, *arguments: Any) -> Any:
    optimizer = healthy(*arguments)
    optimizer.decayed = [optimizer.weights]
    return optimizer


def _decay_in_the_gradient(
    healthy: Function, model: Any, lr: float, decay: float, limit: Any
) -> Any:
    """Adam's L2 penalty, which AdamW was made to replace."""
    optimizer = healthy(model, lr, 0.0, limit)
    optimizer._adamw = torch.optim.Adam([optimizer.weights], weight_decay=decay)
    return optimizer


def _scaled_up_to_the_limit(healthy: Function, *arguments: Any) -> Any:
    optimizer = healthy(*arguments)
    step = optimizer.step
    optimizer.step = lambda gradient: step(gradient * optimizer.max_grad_norm / gradient.norm())
    return optimizer


def _saved_without_rslora(healthy: Function, model: Any, folder: Any, note: Any) -> None:
    healthy(model, folder, note)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_rslora": False}))


def _another_dropout(healthy: Function, *arguments: Any, **options: Any) -> Any:
    return healthy(*arguments, **options | {"preserve_rng_state": False})


def _one_norm_for_both(healthy: Function, layer: Any, *arguments: Any, **options: Any) -> Any:
    with patch.dict(layer._modules, k_norm=layer.q_norm):
        return healthy(layer, *arguments, **options)


def _last_position(healthy: Function, hidden: Tensor, places: Tensor) -> Tensor:
    width = hidden.shape[1]
    return healthy(hidden, (places // width + 1) * width - 1)


def _rows_run_together(healthy: Function, packing: Any, *arguments: Any) -> Tensor:
    return healthy(None, *arguments)


def _one_long_row(healthy: Function, backend: str) -> Function:
    attend = healthy(backend)
    return lambda packing, **qkv: attend(Packing.of([sum(packing.lengths)], "cpu"), **qkv)


def _one_factor_a_little_off(healthy: Function, factors: Any, dtype: torch.dtype) -> Any:
    """Far inside any tolerance: only a comparison of bits can see it."""
    packed = healthy(factors, dtype)
    packed.b[:, 16:32] *= 1.001
    return packed


def _prompt_trained_too(healthy: Function, rows: Any, *arguments: Any, **options: Any) -> Any:
    return healthy([evolve(row, start=min(row.start, 1)) for row in rows], *arguments, **options)


def _all_turns_trained(healthy: Function, rows: Any, *arguments: Any, **options: Any) -> Any:
    return healthy([evolve(row, masked=()) for row in rows], *arguments, **options)


def _padding_cached(healthy: Function, model: Any, prompts: Any) -> Any:
    width = max(map(len, prompts))
    _, cache = healthy(model, [[*prompt, *[0] * (width - len(prompt))] for prompt in prompts])
    logits, own = healthy(model, prompts)
    cache.positions = own.positions
    return logits, cache


def _states_not_updated(healthy: Function, model: Any, cache: Any, tokens: Tensor) -> Tensor:
    logits = healthy(model, cache, tokens)
    cache._next_states = list(cache._states)
    return logits


def _positions_one_behind(healthy: Function, model: Any, cache: Any, tokens: Tensor) -> Tensor:
    def behind(_: Any, arguments: Any, given: Any) -> Any:
        return arguments, given | {"position_ids": given["position_ids"] - 1}

    with model.backbone.register_forward_pre_hook(behind, with_kwargs=True):
        return healthy(model, cache, tokens)


def _q_and_k_swapped(healthy: Function, backend: str, device: str) -> Function:
    rule = healthy(backend, device)
    return lambda q, k, *rest: rule(k, q, *rest)


def _rewritten(file: str, change: Function) -> Misbehaviour:
    def misbehave(healthy: Function, model: Any, folder: Any, note: Any) -> None:
        healthy(model, folder, note)
        save_file(change(load_file(folder / file)), folder / file)

    return misbehave


def _chunk_size_by_process(healthy: Function, **arguments: Any) -> Tensor:
    return healthy(**arguments | {"chunk_size": 8 + hash("the fastest") % 32})


def _rows_in_any_order(
    healthy: Function, model: Any, optimizer: Any, parts: Any, **options: Any
) -> Tensor:
    rows = [row for part in parts for row in part]
    return healthy(model, optimizer, [[row] for row in random.sample(rows, len(rows))], **options)


_BY_KIND: dict[str, list[tuple[str, Site, Misbehaviour]]] = {
    "one gradient wrong": [
        ("GDN: dβ 0.5% too large", GDN, wrong_gradient("beta", scaled(1.005))),
        ("GDN: no dg", GDN, wrong_input("g", Tensor.detach)),
        ("GDN: dv of one head 0.5% too large", GDN, wrong_gradient("v", scaled(1.005, 2, 1))),
        ("GDN: dk 1% off at position 64", GDN, wrong_gradient("k", scaled(0.99, 1, 64))),
        ("GDN: initial state's gradient zero", GDN, wrong_gradient("initial_state", scaled(0.0))),
        ("PyTorch GDN: dv 0.5% too large, in the model", TORCH_GDN, _torch_path_with_wrong_dv),
        (
            "PyTorch GDN: dv 0.5% too large, far from the one target",
            evolve(TORCH_GDN, training=CONTROLS),
            _torch_path_with_wrong_dv,
        ),
        ("KDA: dA_log 0.5% too small", KDA, wrong_gradient("A_log", scaled(0.995))),
        ("conv: dweight of one tap 0.1% off", CONV, wrong_gradient("weight", scaled(1.001, 1, 0))),
        ("attention: dk 0.5% too large", FLASH, wrong_gradient("k", scaled(1.005))),
        (
            "Mamba-3: dtrap 1% off at position 16",
            MAMBA,
            wrong_gradient("trap", scaled(1.01, 2, 16)),
        ),
        ("norm: dgate of one head 0.1% off", NORM, wrong_gradient("gate", scaled(1.001, 2, 1))),
        ("glu: dgate 0.1% too large", GLU, wrong_gradient("gate", scaled(1.001))),
        ("LoRA: dA of one rank 0.1% off", LORA, wrong_gradient("a", scaled(1.001, 0, 1))),
        ("gated LoRA: dA of one rank 0.1% off", GATED, wrong_gradient("a", scaled(1.001, 0, 1))),
        ("gated LoRA: dgate 0.1% too large", GATED, wrong_gradient("gate", scaled(1.001))),
        ("residual norm: dbranch 0.1% off", RESIDUAL, wrong_gradient("branch", scaled(1.001))),
        ("joined LoRA: dx 0.1% too large", JOINED, wrong_gradient("x", scaled(1.001))),
        (
            "joined LoRA: dx takes two layers' weights for each other's",
            JOINED,
            wrong_input("weights", lambda weights: (weights[0], weights[2], weights[1])),
        ),
        ("loss: dx of one token 0.1% off", FUSED_LOSS, wrong_gradient("x", scaled(1.001, 0, 1))),
    ],
    "strides assumed": [
        (
            "conv: dy read as contiguous",
            CONV,
            wrong_output(lambda y: with_gradient(y, read_as_contiguous)),
        ),
        ("GDN: v read as contiguous", GDN, wrong_input("v", read_as_contiguous)),
    ],
    "last partial chunk, or a short row": [
        ("conv: no dweight under the window's length", CONV, _short_rows_lose_dweight),
        ("GDN: final state misses the partial chunk", GDN, _state_of_whole_chunks),
        ("attention: no dv past the last whole tile", FLASH, _last_keys_lose_dv),
    ],
    "heads in the wrong group": [
        ("GDN: key head by remainder", GDN, groups_by_remainder(2, "v", 2, "q", "k")),
        ("attention: KV head by remainder", FLASH, groups_by_remainder(1, "q", 1, "k", "v")),
        ("Mamba-3: group by remainder", MAMBA, groups_by_remainder(3, "v", 2, "q", "k")),
    ],
    "state leaks between packed rows": [
        ("fused conv: positions ignored", SPLIT_CONV, wrong_input("positions", lambda _: None)),
        ("attention: packed rows run together", PACKED_ATTENTION, _one_long_row),
        ("the model's conv runs packed rows together", PACKING, _rows_run_together),
        ("conv: boundaries ignored", CONV, wrong_input("cu_seqlens", lambda x: x[[0, -1]])),
        ("GDN: a boundary one token late", GDN, wrong_input("cu_seqlens", _first_boundary_late)),
        ("KDA: a boundary one token late", KDA, wrong_input("cu_seqlens", _first_boundary_late)),
    ],
    "reads of unwritten memory": [
        ("conv: dbias reads fresh memory", CONV, wrong_gradient("bias", _sum_into_fresh_memory)),
        ("GDN: dg reads fresh memory", GDN, wrong_gradient("g", _sum_into_fresh_memory)),
    ],
    "lower precision inside": [
        ("Mamba-3: dt rounded to FP16", MAMBA, wrong_input("dt", rounded(torch.float16))),
        ("GDN: decay rounded to BF16", GDN, wrong_input("g", rounded(torch.bfloat16))),
        ("KDA: q at TF32's precision", KDA, wrong_input("q", rounded(torch.float16))),
        (
            "LoRA: training packs other low halves than scoring",
            PACKED_FACTORS,
            _one_factor_a_little_off,
        ),
    ],
    "silent fallback": [
        ("norm: PyTorch computes it", NORM, lambda _, **given: references.rms_norm(**given)),
        ("GDN: PyTorch computes it", GDN, _in_pytorch(chunked_delta_rule)),
        ("conv: PyTorch computes the backward", CONV, _backward_in_pytorch),
        ("attention: SDPA takes its math back end", SDPA, _math_attention),
    ],
    "padding, or the wrong token pooled": [
        ("the last position is pooled", POOLING, _last_position),
        (
            "the last token but one is pooled",
            POOLING,
            lambda pool, hidden, n: pool(hidden, (n - 1).clamp(min=0)),
        ),
    ],
    "loss averaged by micro-batch": [
        ("each micro-batch divides by its own labels", LOSS, _mean_of_micro_batch),
    ],
    "the step or the binding wrong": [
        ("a missing label trains as the first class", LOSS, _missing_as_first_class),
        ("AdamW's default weight decay is left on", OPTIMIZER, _with_weight_decay),
        ("dropout never happens", DROPOUT, lambda _, x, *options: x),
        ("the fused layer gives the keys the queries' norm", WIRING, _one_norm_for_both),
        ("the prompt is trained on too", BATCHES, _prompt_trained_too),
        ("the turns between answers are trained on too", BATCHES, _all_turns_trained),
        ("recomputing draws another dropout", RECOMPUTE, _another_dropout),
        ("recomputing for a budget draws another dropout", BUDGET, _another_dropout),
        ("every GDN back end is bound with q and k swapped", TORCH_GDN, _q_and_k_swapped),
    ],
    "a setting of the training not honoured": [
        (
            "every linear layer is adapted, whatever the targets",
            TARGETS,
            with_options(targets=None),
        ),
        ("rsLoRA is scaled as plain LoRA", TARGETS, with_options(rslora=False)),
        ("rsLoRA is saved as plain LoRA", evolve(SAVING, training=CONTROLS), _saved_without_rslora),
        (
            "the weight decay is 5% short",
            SET_OPTIMIZER,
            lambda make, model, lr, decay, limit: make(model, lr, 0.95 * decay, limit),
        ),
        ("the heads' biases decay", SET_OPTIMIZER, _biases_decay),
        ("the weight decay goes into the gradient", SET_OPTIMIZER, _decay_in_the_gradient),
        ("clipping is left on", SET_OPTIMIZER, lambda make, *given: make(*given[:3])),
        ("clipping is at 1, whatever the limit", OPTIMIZER, lambda make, *given: make(*given[:3])),
        ("a small gradient is scaled up to the limit", OPTIMIZER, _scaled_up_to_the_limit),
    ],
    "a wrong cache in decoding": [
        ("a prompt's padding goes into its states", PREFILL, _padding_cached),
        ("the recurrent states are not updated", CACHED_STEP, _states_not_updated),
        ("a new token's position is one behind", CACHED_STEP, _positions_one_behind),
    ],
    "checkpoint incomplete": [
        (
            "a head is left out",
            SAVING,
            _rewritten("heads.safetensors", lambda x: {n: x[n] for n in x if "five" not in n}),
        ),
        (
            "the factors are saved in BF16",
            SAVING,
            _rewritten("adapter_model.safetensors", lambda x: {n: x[n].bfloat16() for n in x}),
        ),
    ],
    "races, or an autotuner's choice": [
        (
            "conv: one ULP of dweight, by process",
            CONV,
            wrong_gradient("weight", one_ulp_up(lambda: hash("this process"))),
        ),
        (
            "attention: one ULP of dq, by call",
            FLASH,
            wrong_gradient("q", one_ulp_up(lambda: secrets.randbits(32))),
        ),
        ("Mamba-3: chunk size by process", MAMBA, _chunk_size_by_process),
        ("micro-batches summed in any order", STEP, _rows_in_any_order),
    ],
}

FAULTS = {
    name: Fault(kind, name, site, misbehave)
    for kind, faults in (*_BY_KIND.items(), *families.BY_KIND.items())
    for name, site, misbehave in faults
}
