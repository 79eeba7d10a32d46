"""Check an adapter against a model, and only then install it: all or nothing, and once."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from attrs import asdict, frozen
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from harness.adapters import sharding
from harness.adapters.arithmetic import find_base_steps, group_layout, name_arithmetic
from harness.adapters.attach import DELTA, Manner, attach
from harness.adapters.base import check_base, check_heads_trained
from harness.adapters.folder import AdapterFolder, read_adapter
from harness.adapters.graphs import may_be_captured
from harness.adapters.guard import Guard
from harness.adapters.installed import HEADS, InstalledAdapter
from harness.adapters.kinds import computes_plain_product, kind_of
from harness.adapters.naming import choose_naming
from harness.adapters.plan import Ledger, Plan, make_plan
from harness.adapters.refusal import Reasons
from harness.adapters.selection import HEAD_NAMES, output_embeddings, select
from harness.adapters.settings import read_settings
from harness.adapters.towers import text_part, tower_modules
from harness.config import Arithmetic
from harness.errors import AdapterRefused, UsageError
from harness.identity.canonical import digest_value
from harness.identity.weights import TensorEntry, describe_tensors
from harness.kernels.launch.packages import require_triton
from harness.models.heads import Heads

Layout = Mapping[str, sharding.Style] | Literal["auto"]


@frozen
class _Checked:
    plan: Plan
    heads: Heads | None
    base: dict[str, TensorEntry]
    details: dict[str, Any]


@torch.inference_mode(False)
@torch.no_grad()
def install_adapter(
    model: nn.Module,
    folder: str | Path,
    *,
    arithmetic: Arithmetic = "native",
    fused: bool | None = None,
    fp32_outputs: Sequence[str] = (),
    base_name: str | None = None,
    base_steps: Sequence[str] = (),
    shard: Layout | None = None,
    device: torch.device | str | None = None,
) -> InstalledAdapter:
    """Install a PEFT LoRA adapter in a BF16 model, in place, for evaluation.

    Raises AdapterRefused with every reason, and the model untouched, unless the adapter fits
    exactly. docs/reference/python-api.md describes the options.
    """
    _require_fresh(model)
    fused = _choose_fused(model, arithmetic, fused, device)
    adapter, reasons = read_adapter(Path(folder)), Reasons()
    checked = _check(model, adapter, base_name, arithmetic, reasons)
    plan, digest, base_weights = checked.plan, adapter.digest, digest_value(checked.base)
    splits = _splits(model, shard, arithmetic, reasons)
    manner = Manner(arithmetic, fused, _logit_layers(model, plan, fp32_outputs), splits)
    reasons.raise_if_any()
    if splits:
        sharding.require_agreement("adapter and base", (digest, base_weights))
    if not any(_is_active(delta) for delta in plan.deltas.values()):
        warnings.warn(
            "the adapter's delta is all zero: it may never have been trained", stacklevel=4
        )
    layout = _describe_layout(model, splits)
    steps = [*find_base_steps(model), *base_steps]

    # Nothing above has changed the model, and nothing below refuses.
    for module, split in splits.items():
        sharding.keep_share(module, split, plan)
    model.to(device).eval().requires_grad_(False)
    layers = attach(model, plan, manner)
    roots = {"": model} | ({HEADS: checked.heads.to(_device(model))} if checked.heads else {})
    guard = Guard(roots, known={} if splits else checked.base)
    for entrance in {model, getattr(model, "base_model", model)}:
        entrance.register_forward_pre_hook(guard.before_forward, with_kwargs=True)
        entrance.register_forward_hook(guard.after_forward, with_kwargs=True)
    return InstalledAdapter(
        digest=digest,
        base_weights=base_weights,
        arithmetic=name_arithmetic(arithmetic, fused, layout["ranks"], steps),
        details=checked.details | {"layout": layout},
        layers=layers,
        heads=checked.heads,
        note=adapter.note,
        guard=guard,
        towers=tower_modules(model),
    )


def _require_fresh(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"install_adapter takes a torch module, not a {type(model).__name__}")
    if any(DELTA in m._modules or isinstance(m, BaseTunerLayer) for m in model.modules()):
        raise AdapterRefused(
            "adapter refused: this model already has an adapter installed. Load the base again."
        )
    if may_be_captured(model):
        raise AdapterRefused(
            "adapter refused: the model is compiled, or a CUDA graph has been captured, and that "
            "would go on running without the delta. Install first, then compile or capture."
        )
    if any(tensor.is_meta for tensor in model.parameters()):
        raise AdapterRefused("adapter refused: the base is not loaded whole, or is offloaded")


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def _choose_fused(
    model: nn.Module, arithmetic: Arithmetic, fused: bool | None, device: torch.device | str | None
) -> bool:
    if arithmetic not in get_args(Arithmetic):
        raise UsageError(f"arithmetic must be native, peft or merged, not {arithmetic!r}")
    possible = arithmetic == "native" and torch.device(device or _device(model)).type == "cuda"
    if fused and not possible:
        raise UsageError("the fused delta kernel needs a GPU and the native arithmetic")
    if possible and fused is not False:
        require_triton("cuda")
        return True
    return False


def _check(
    model: nn.Module,
    adapter: AdapterFolder,
    base_name: str | None,
    arithmetic: Arithmetic,
    reasons: Reasons,
) -> _Checked:
    settings = read_settings(adapter.config, reasons)
    naming = choose_naming(model, adapter.tensors, adapter.note.root)
    modules = naming.modules(model)
    text = text_part(model, naming, settings, adapter.tensors)
    if text.left_out and not text.tensors:
        reasons.add("it adapts the vision tower alone, so a text would get the base's score")
        reasons.raise_if_any()
    selection = select(model, modules, text.settings, text.tensors, reasons)
    plan = make_plan(modules, selection, text.settings, text.tensors, reasons)
    for name in adapter.other_weight_files:
        reasons.add("the folder has tensor files that would go unused", name)
    state = model.state_dict().items()
    base = describe_tensors({name: t for name, t in state if isinstance(t, torch.Tensor)})
    recognised = check_base(model, base, naming, adapter.note, settings, base_name, reasons)
    supplied = {modules[name] for name in selection.replaced} | plan.vouched_for
    check_heads_trained(model, supplied, reasons)
    _check_arithmetic(model, plan, arithmetic, reasons)
    details = {
        "key_mapping": asdict(naming),
        "base_recognised_by": recognised,
        "tensors": len(adapter.tensors) + len(adapter.heads),
        "adapted_layers": len(plan.deltas),
        "whole_tensors": sum(map(len, plan.whole.values())) + len(adapter.heads),
        "copies_of_base": plan.copies_of_base,
    } | ({"left_out": text.left_out} if text.left_out else {})
    return _Checked(plan, _read_heads(model, adapter, reasons), base, details)


def _check_arithmetic(
    model: nn.Module, plan: Plan, arithmetic: Arithmetic, reasons: Reasons
) -> None:
    if arithmetic != "native" and any(kind_of(module) == "grouped" for module in plan.deltas):
        reasons.add(f"PEFT has no grouped layer, so there is no {arithmetic} arithmetic for one")
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    if arithmetic == "merged" and any(uses[id(module.weight)] > 1 for module in plan.deltas):
        reasons.add("an adapted matrix is tied to another, so merging it has no one meaning")
    hooked = any(module._forward_pre_hooks or module._forward_hooks for module in plan.deltas)
    if arithmetic == "peft" and hooked:
        reasons.add("adapted layers have hooks, and PEFT would add its delta outside of those")


def _read_heads(model: Any, adapter: AdapterFolder, reasons: Reasons) -> Heads | None:
    classes = {head: len(names) for head, names in adapter.note.labels.items()}
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    width = getattr(text, "hidden_size", 0)
    ledger = Ledger(dict(adapter.heads), reasons)
    tensors: dict[str, Any] = {
        f"{HEADS}.{head}.{name}": ledger.take([f"{HEADS}.{head}.{name}"], shape)
        for head, count in classes.items()
        for name, shape in (("weight", (count, width)), ("bias", (count,)))
    }
    for key in ledger.missing:
        reasons.add("a head would be left randomly initialised: its tensors are missing", key)
    for key in ledger.left:
        reasons.add("tensors belong to no head that harness.json lists", key)
    if not tensors or any(tensor is None for tensor in tensors.values()):
        return None
    with torch.device("meta"):  # so that the caller's random stream is not drawn from
        heads = Heads(width, classes)
    heads.restore(tensors)
    return heads.requires_grad_(False)


def _logit_layers(model: nn.Module, plan: Plan, names: Sequence[str]) -> set[nn.Module]:
    """The layers asked for, and the last layer of each head that the adapter touches."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        module = modules.get(name)
        if module is None or not (kind_of(module) and computes_plain_product(module)):
            raise UsageError(f"fp32_outputs: {name} is not a linear layer of this model")
    heads: list[Any] = [output_embeddings(model), *map(modules.get, HEAD_NAMES)]
    last = {[m for m in head.modules() if kind_of(m)][-1] for head in heads if _has_layer(head)}
    return {modules[name] for name in names} | (last & (plan.deltas.keys() | plan.whole.keys()))


def _has_layer(head: Any) -> bool:
    return head is not None and any(map(kind_of, head.modules()))


def _splits(
    model: nn.Module, shard: Layout | None, arithmetic: Arithmetic, reasons: Reasons
) -> dict[nn.Module, sharding.Split]:
    if shard is None:
        return {}
    if arithmetic != "native":
        raise UsageError(f"the {arithmetic} arithmetic runs on one rank; only native is sharded")
    layout = sharding.default_layout(model) if isinstance(shard, str) else shard
    return sharding.plan_splits(model, layout, reasons)


def _describe_layout(
    model: nn.Module, splits: Mapping[nn.Module, sharding.Split]
) -> dict[str, Any]:
    styles = {name: splits[m].style for name, m in model.named_modules() if m in splits}
    ranks = max((split.ranks for split in splits.values()), default=1)
    return {"ranks": ranks, "split": group_layout(styles)}


def _is_active(delta: Any) -> bool:
    has_bias = delta.b_bias is not None and delta.b_bias.any()
    return bool(delta.scale and ((delta.a.any() and delta.b.any()) or has_bias))
