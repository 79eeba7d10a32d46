"""Check an adapter against a model, and only then install it: all or nothing, and once."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from attrs import asdict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from harness.adapters import sharding
from harness.adapters.arithmetic import find_base_steps, name_arithmetic
from harness.adapters.attach import DELTA, attach
from harness.adapters.base import check_base, check_heads_trained
from harness.adapters.folder import AdapterFolder, read_adapter
from harness.adapters.graphs import may_be_captured
from harness.adapters.guard import Guard
from harness.adapters.installed import HEADS, InstalledAdapter
from harness.adapters.kinds import computes_plain_product, kind_of
from harness.adapters.naming import choose_naming, text_part, tower_modules
from harness.adapters.plan import Ledger, Plan, make_plan
from harness.adapters.quantized import Device, as_trained, check_format, format_of, held_as
from harness.adapters.refusal import Reasons
from harness.adapters.routed import with_bare_names_read
from harness.adapters.selection import HEAD_NAMES, output_embeddings, select
from harness.adapters.settings import read_settings
from harness.config import Arithmetic, BaseFormat
from harness.errors import AdapterRefused, UsageError
from harness.identity.canonical import digest_value
from harness.identity.weights import TensorEntry
from harness.kernels.packages import require_triton
from harness.models.heads import Heads
from harness.models.loading import identify_nf4
from harness.models.placement import describe_weights
from harness.receipts.base_format import TRAINED_ON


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
    shard: sharding.Layout | None = None,
    device: torch.device | str | None = None,
    base_format: BaseFormat | None = None,
) -> InstalledAdapter:
    """Install a PEFT LoRA adapter in a BF16 or NF4 model, in place, for evaluation.

    Raises AdapterRefused with every reason, and the model untouched, unless the adapter fits
    exactly. docs/reference/python-api.md describes the options.
    """
    _require_fresh(model)
    fused = _choose_fused(model, arithmetic, fused, device)
    adapter, reasons = read_adapter(Path(folder)), Reasons()
    with held_as(model, base_format, adapter.note, device):
        check_format(model, base_format, adapter.note, reasons)
        plan, base, details = _check(model, adapter, base_name, arithmetic, device, reasons)
        heads = _read_heads(model, adapter, reasons)
        digest, base_weights = adapter.digest, digest_value(base)
        if shard is not None and arithmetic != "native":
            raise UsageError(
                f"the {arithmetic} arithmetic runs on one rank; only native is sharded"
            )
        splits = {} if shard is None else sharding.plan_splits(model, shard, reasons)
        plan.fp32_outputs = _logit_layers(model, plan, fp32_outputs)
        reasons.raise_if_any()
        if splits:
            sharding.require_agreement("adapter and base", (digest, base_weights))
    if all(delta.is_zero for delta in plan.all_deltas):
        warnings.warn(
            "the adapter's delta is all zero: it may never have been trained", stacklevel=4
        )
    layout = sharding.describe_layout(model, splits)
    nf4 = identify_nf4(model, base)
    steps = [*["NF4 weights, dequantised to BF16"] * len(nf4), *find_base_steps(model), *base_steps]

    # Nothing below refuses.
    for module, split in splits.items():
        sharding.keep_share(module, split, plan)
    model.to(device).eval().requires_grad_(False)
    layers = attach(model, plan, splits, arithmetic, fused)
    roots = {"": model} | ({HEADS: heads.to(_device(model))} if heads else {})
    guard = Guard(roots, known={} if splits else base)
    for entrance in {model, getattr(model, "base_model", model)}:
        entrance.register_forward_pre_hook(guard.before_forward, with_kwargs=True)
        entrance.register_forward_hook(guard.after_forward, with_kwargs=True)
    return InstalledAdapter(
        digest=digest,
        base_weights=base_weights,
        arithmetic=name_arithmetic(arithmetic, fused, layout["ranks"], steps, bool(plan.routed)),
        details=details | {"layout": layout},
        layers=layers,
        heads=heads,
        note=adapter.note,
        guard=guard,
        towers=tower_modules(model),
        nf4=nf4.get("nf4"),
    )


def plan_adapter(model: nn.Module, adapter: AdapterFolder) -> Plan:
    """What `install_adapter` would install. It reads no weights, so the model need have none."""
    reasons = Reasons()
    settings = with_bare_names_read(model, read_settings(adapter.config, reasons), reasons)
    modules = choose_naming(model, adapter.tensors, adapter.note.root).modules(model)
    selection = select(model, modules, settings, adapter.tensors, reasons)
    plan = make_plan(modules, selection, settings, adapter.tensors, reasons)
    reasons.raise_if_any()
    return plan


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
    device: Device,
    reasons: Reasons,
) -> tuple[Plan, dict[str, TensorEntry], dict[str, Any]]:
    """Gives the plan, the digests of the base's tensors, and the details for a receipt."""
    settings = with_bare_names_read(model, read_settings(adapter.config, reasons), reasons)
    naming = choose_naming(model, adapter.tensors, adapter.note.root)
    modules = naming.modules(model)
    settings, tensors, left_out = text_part(model, naming, settings, adapter.tensors)
    if left_out and not tensors:
        reasons.add("it adapts the vision tower alone, so a text would get the base's score")
        reasons.raise_if_any()
    selection = select(model, modules, settings, tensors, reasons)
    plan = make_plan(modules, selection, settings, tensors, reasons)
    for name in adapter.other_weight_files:
        reasons.add("the folder has tensor files that would go unused", name)
    state = model.state_dict().items()
    base = describe_weights({name: t for name, t in state if isinstance(t, torch.Tensor)})
    trained_on = as_trained(model, base, adapter.note, device)
    recognised = check_base(model, trained_on, naming, adapter.note, settings, base_name, reasons)
    replaced = {modules[name] for name, trained in selection.whole.items() if "weight" in trained}
    check_heads_trained(model, replaced | plan.vouched_for, reasons)
    _check_arithmetic(model, plan, arithmetic, reasons)
    details = {
        "key_mapping": asdict(naming),
        "base_recognised_by": recognised,
        "tensors": len(adapter.tensors) + len(adapter.heads),
        "adapted_layers": len(plan.all_deltas),
        "whole_tensors": sum(map(len, plan.whole.values())) + len(adapter.heads),
        "copies_of_base": plan.copies_of_base,
    } | ({"left_out": left_out} if left_out else {})
    if adapter.note.base_format == "nf4":
        details[TRAINED_ON] = "nf4"
    return plan, base, details


def _check_arithmetic(
    model: nn.Module, plan: Plan, arithmetic: Arithmetic, reasons: Reasons
) -> None:
    if arithmetic != "native" and any(kind_of(module) == "grouped" for module in plan.deltas):
        reasons.add(f"PEFT has no grouped layer, so there is no {arithmetic} arithmetic for one")
    if arithmetic != "native" and format_of(model) == "nf4":
        reasons.add(f"the base is in NF4, which has the native arithmetic and no {arithmetic}")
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
    inside = (list(filter(kind_of, head.modules())) for head in heads if head is not None)
    last = {layers[-1] for layers in inside if layers}
    return {modules[name] for name in names} | (last & (plan.deltas.keys() | plan.whole.keys()))
