"""Bind a model's kernels to named back ends, and prove that those ran.

Left alone, transformers picks a package or falls back to PyTorch, with one warning at most.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from attrs import define, field
from torch import Tensor

from harness.errors import HarnessError, KernelDidNotRun
from harness.kernels import backends
from harness.kernels.backends import Function
from harness.kernels.launches import Launches, pinned_launches
from harness.kernels.packing import Packing
from harness.kernels.qwen import qwen_module


def model_backends(use: str, device: str, precision: str, *, hybrid: bool = True) -> dict[str, str]:
    """The back end of each of the model's kernels, for a value of `kernels.use`."""
    linear = {"gdn": use, "conv": use} if hybrid else {}
    return linear | {"attention": backends.attention_backend(device, precision)}


@define
class Usage:
    backends: Mapping[str, str]
    calls: Counter[str] = field(factory=Counter)
    launches: Launches = field(factory=Launches)

    def require_ran(self, *, backward: bool) -> None:
        for kernel, backend in self.backends.items():
            if not self.calls[kernel]:
                raise KernelDidNotRun(f"the model never called the {backend} back end of {kernel}")
            if backend == "fla":
                require_launches(kernel, self.launches, self.calls[kernel], backward=backward)

    def summary(self) -> dict[str, Any]:
        """For a receipt's `backends`."""
        return {
            kernel: {"backend": backend, "calls": self.calls[kernel]}
            for kernel, backend in self.backends.items()
        }


def require_launches(kernel: str, launches: Launches, calls: int, *, backward: bool) -> None:
    forward_name, backward_name = backends.LAUNCH_EVIDENCE[kernel]
    for direction, name, least in (
        ("forward", forward_name, calls),
        ("backward", backward_name, int(backward)),
    ):
        if launches.matching(name) < least:
            raise KernelDidNotRun(
                f"silent fallback: fla's {kernel} {direction} launched "
                f"{launches.matching(name)} Triton kernels named *{name}* in {calls} calls"
            )


def route_attention(model: Any) -> None:
    """From now on the model runs only where kernels are bound.

    transformers makes no mask for an attention that it does not know, even inside a graph.
    """
    model.config.get_text_config()._attn_implementation = "bound"


@contextmanager
def bind_kernels(chosen: Mapping[str, str], device: str) -> Iterator[Usage]:
    """For whole rows, right-padded or packed, with no cache. Call `require_ran` afterwards."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    usage = Usage(chosen)
    with ExitStack() as stack:
        attention = partial(_attend, usage, backends.attention(chosen["attention"]))
        stack.enter_context(
            patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: attention)
        )
        if "gdn" in chosen:
            mixers = patch.multiple(
                qwen_module(),
                torch_chunk_gated_delta_rule=partial(
                    _run_gdn, usage, backends.gdn(chosen["gdn"], device)
                ),
                causal_conv1d_fn=partial(_run_conv, usage, backends.conv(chosen["conv"], device)),
            )
            stack.enter_context(mixers)
        if "fla" in chosen.values():
            usage.launches = stack.enter_context(pinned_launches())
        yield usage


def _run_gdn(
    usage: Usage,
    gdn: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **given: Any,
) -> tuple[Tensor, None]:
    usage.calls["gdn"] += 1
    _refuse_options("gdn", given, "initial_state", "cu_seqlens")
    return _by_rows(given, lambda *rows: gdn(*rows)[0], q, k, v, g, beta), None


def _run_conv(
    usage: Usage,
    conv: Function,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **given: Any,
) -> Tensor:
    usage.calls["conv"] += 1
    if given.get("activation") != "silu":
        raise HarnessError(f"the conv is gated with SiLU, not {given.get('activation')}")
    return _by_rows(given, lambda rows: conv(rows, weight, bias=bias)[0], x.mT).mT


def _attend(
    usage: Usage,
    attention: Function,
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    **given: Any,
) -> tuple[Tensor, None]:
    usage.calls["attention"] += 1
    _refuse_options("attention", {"mask": attention_mask, "dropout": given.get("dropout") or None})
    _refuse_options("attention", given, "softcap", "s_aux", "position_bias")
    if not getattr(layer, "is_causal", True):
        raise HarnessError("the bound attention kernel is causal, and this model's is not")
    factor = (given.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
    if not math.isclose(factor, 1):
        q = q * factor

    def time_major(*rows: Tensor) -> Tensor:
        return attention(*(x.transpose(1, 2) for x in rows)).transpose(1, 2)

    return _by_rows(given, time_major, *(x.transpose(1, 2) for x in (q, k, v))), None


def _by_rows(given: Mapping[str, Any], function: Function, *tensors: Tensor) -> Tensor:
    packing: Packing | None = given.get("packing")
    return packing.by_rows(function, *tensors) if packing else function(*tensors)


def _refuse_options(kernel: str, given: Mapping[str, Any], *names: str) -> None:
    if unsupported := [name for name in names or given if given.get(name) is not None]:
        raise HarnessError(f"the bound {kernel} kernel takes no {', '.join(unsupported)}")
