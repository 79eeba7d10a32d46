"""Tensor parallelism on torch.distributed: FP32 partial sums are reduced before the rounding."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

import torch
from attrs import evolve, frozen
from torch import Tensor, distributed, nn

from harness.adapters.arithmetic import any_layer
from harness.adapters.kinds import has_own_forward, kind_of, matrix
from harness.adapters.plan import Plan
from harness.adapters.refusal import Reasons
from harness.errors import HarnessError, UsageError
from harness.models.families import FAMILIES

Style = Literal["column", "row", "group", "gather"]
"""`column` and `group` leave the output split, for a `row` layer; `gather` joins it again."""
Layout = Mapping[str, Style] | Literal["auto"]
"""Styles by module name, or by a shell pattern for it."""

_PAIRED = [prefix for family in FAMILIES for prefix in family.paired_blocks]
_PAIRS = {
    "Attention": (("q_proj", "k_proj", "v_proj"), "o_proj"),
    "MLP": (("gate_proj", "up_proj"), "down_proj"),
}
_ON_A_SHARE = ("RMSNorm", "Activation", "SiLU", "GELU", "ReLU")


@frozen
class Split:
    style: Style
    size: int
    """Of the whole dimension that is split: outputs, inputs, or groups."""
    rank: int
    ranks: int

    @property
    def share(self) -> int:
        return -(-self.size // self.ranks)

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        """A copy of this rank's part, so that the rest can be freed."""
        unit = tensor.shape[dim] // self.size
        start = min(self.rank * self.share, self.size)
        length = min(self.share, self.size - start)
        part = tensor.detach().narrow(dim, start * unit, length * unit)
        return part.clone(memory_format=torch.contiguous_format)


def default_layout(model: nn.Module) -> dict[str, Style]:
    """Known attention and MLP blocks go in pairs. `gather` is right for any other linear layer."""
    ranks = _world()[1]
    layout: dict[str, Style] = {
        name: "gather"
        for name, module in model.named_modules()
        if kind_of(module) in ("linear", "transposed")
        and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and len(matrix(module)) >= ranks
    }
    for name, block in model.named_modules():
        for part, (columns, row) in _PAIRS.items():
            known = type(block).__name__ in [prefix + part for prefix in _PAIRED]
            if known and _divides(block, row, ranks) and _is_bare(block):
                layout |= {f"{name}.{column}": "column" for column in columns}
                layout[f"{name}.{row}"] = "row"
    return layout


def _divides(block: Any, row: str, ranks: int) -> bool:
    if row == "o_proj":
        return block.config.num_key_value_heads % ranks == 0
    return block.down_proj.in_features % ranks == 0


def _is_bare(block: nn.Module) -> bool:
    """A quantiser inside would take its scale from a share of the values, not from them all."""
    return not any(
        _has_steps(child) or not (kind_of(child) or type(child).__name__.endswith(_ON_A_SHARE))
        for child in block.children()
    )


def _has_steps(module: nn.Module) -> bool:
    own_forward = kind_of(module) is not None and has_own_forward(module)
    return bool(module._forward_pre_hooks or module._forward_hooks or own_forward)


def plan_splits(model: nn.Module, layout: Layout, reasons: Reasons) -> dict[nn.Module, Split]:
    splits = {}
    for pattern, style in (default_layout(model) if isinstance(layout, str) else layout).items():
        if style not in get_args(Style):
            raise UsageError(f"{pattern}: a layer is split by {', '.join(get_args(Style))}")
        matched = [(n, m) for n, m in model.named_modules() if fnmatchcase(n, pattern)]
        if not matched:
            reasons.add("the layout names layers that this base does not have", pattern)
        for name, module in matched:
            if problem := _why_not(module, style):
                reasons.add("layers cannot be split as the layout asks", f"{name}: {problem}")
            else:
                splits[module] = Split(style, _split_size(module, style), *_world())
    return splits


def describe_layout(model: nn.Module, splits: Mapping[nn.Module, Split]) -> dict[str, Any]:
    """The styles are by name, with `*` for the layer numbers wherever all are split alike."""
    styles = sorted((name, splits[m].style) for name, m in model.named_modules() if m in splits)
    kinds = Counter(pattern for pattern, _ in {(any_layer(name), style) for name, style in styles})
    grouped = {any_layer(n) if kinds[any_layer(n)] == 1 else n: style for n, style in styles}
    return {"ranks": max((split.ranks for split in splits.values()), default=1), "split": grouped}


def _split_size(module: Any, style: Style) -> int:
    return module.n_groups if style == "group" else matrix(module).shape[style == "row"]


def _why_not(module: nn.Module, style: Style) -> str | None:
    kind, ranks = kind_of(module), _world()[1]
    if kind in (None, "embedding") or (kind == "grouped") != (style == "group"):
        return f"a {type(module).__name__} has no {style} split"
    if style != "gather" and _has_steps(module):
        return "its own steps would see a share of the values; use gather"
    if style != "gather" and _split_size(module, style) % ranks:
        return f"{_split_size(module, style)} does not divide among {ranks} ranks"
    return None


def _world() -> tuple[int, int]:
    if not distributed.is_initialized():
        raise UsageError("to shard a model, start with torchrun and call init_process_group first")
    return distributed.get_rank(), distributed.get_world_size()


def keep_share(module: Any, split: Split, plan: Plan) -> None:
    """Cut a layer's base tensors, and its part of the plan, down to this rank's share."""
    by_row = split.style == "row"
    dims = {"weight": int(by_row != (kind_of(module) == "transposed"))}
    dims |= {} if by_row or module.bias is None else {"bias": 0}
    whole = plan.whole.get(module, {})
    for name, dim in dims.items():
        setattr(module, name, nn.Parameter(split.take(getattr(module, name), dim), False))
        if name in whole:
            whole[name] = split.take(whole[name], dim)
    if split.style == "group":
        module.n_groups = split.share
    if (delta := plan.deltas.get(module)) is None:
        return
    if by_row:
        plan.deltas[module] = evolve(delta, a=split.take(delta.a, 1))
    else:
        plan.deltas[module] = evolve(
            delta,
            a=split.take(delta.a, 0) if split.style == "group" else delta.a,
            b=split.take(delta.b, 0),
            b_bias=None if delta.b_bias is None else split.take(delta.b_bias, 0),
        )


def sharded_forward(
    layer: Any,
    split: Split,
    x: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dim = -2 if split.style == "group" else -1
    if split.style in ("group", "row") and x.shape[dim] == split.size:  # it is not split yet
        x = x.narrow(dim, split.rank * split.share, split.share)
    if split.style in ("column", "group"):
        return layer(x, out_dtype=out_dtype, out=out)
    total = layer(x, out_dtype=torch.float32)
    if split.style == "row":
        distributed.all_reduce(total)
    else:
        total = _gathered(total, split)
    if out is not None:
        return out.copy_(total)
    return total.to(out_dtype or (torch.float32 if layer.fp32_output else x.dtype))


def _gathered(own: Tensor, split: Split) -> Tensor:
    padded = nn.functional.pad(own, (0, split.share - own.shape[-1])).contiguous()
    parts = [torch.empty_like(padded) for _ in range(split.ranks)]
    distributed.all_gather(parts, padded)
    return torch.cat(parts, dim=-1)[..., : split.size].contiguous()


def from_every_rank(value: Any) -> list[Any]:
    values: list[Any] = [None] * _world()[1]
    distributed.all_gather_object(values, value)
    return values


def require_agreement(what: str, value: Any) -> None:
    values = from_every_rank(value)
    if others := [rank for rank, other in enumerate(values) if other != values[0]]:
        raise HarnessError(f"rank {others[0]} and rank 0 do not have the same {what}")
