"""Bind Qwen3.5's kernels to named back ends, and prove that those ran.

Left alone, transformers picks a package or falls back to PyTorch, with one warning at most.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from attrs import define, field
from torch import Tensor

from harness.errors import HarnessError, KernelDidNotRun
from harness.kernels import backends
from harness.kernels.launches import Launches, pinned_launches
from harness.kernels.qwen import qwen_module


def model_backends(use: str, device: str, precision: str) -> dict[str, str]:
    """The back end of each of the model's kernels, for a value of `kernels.use`."""
    return {"gdn": use, "conv": use, "attention": backends.attention_backend(device, precision)}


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


@contextmanager
def bind_kernels(chosen: Mapping[str, str], device: str) -> Iterator[Usage]:
    """For whole right-padded rows with no cache. Call `require_ran` on the result afterwards."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    gdn, conv = backends.gdn(chosen["gdn"], device), backends.conv(chosen["conv"], device)
    attention = backends.attention(chosen["attention"])
    usage = Usage(chosen)

    def run_gdn(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **given: Any) -> Any:
        usage.calls["gdn"] += 1
        _refuse_options("gdn", given, "initial_state", "cu_seqlens")
        return gdn(q, k, v, g, beta)

    def run_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
        usage.calls["conv"] += 1
        if given.get("activation") != "silu":
            raise HarnessError(f"the conv is gated with SiLU, not {given.get('activation')}")
        return conv(x.mT, weight, bias=bias)[0].mT

    def run_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any) -> Any:
        usage.calls["attention"] += 1
        _refuse_options("attention", {"mask": mask, "dropout": given.get("dropout") or None})
        return attention(q, k, v).transpose(1, 2), None

    with ExitStack() as stack:
        stack.enter_context(patch.object(qwen_module(), "torch_chunk_gated_delta_rule", run_gdn))
        stack.enter_context(patch.object(qwen_module(), "causal_conv1d_fn", run_conv))
        stack.enter_context(
            patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: run_attention)
        )
        if "fla" in chosen.values():
            usage.launches = stack.enter_context(pinned_launches())
        yield usage


def _refuse_options(kernel: str, given: Mapping[str, Any], *names: str) -> None:
    if unsupported := [name for name in names or given if given.get(name) is not None]:
        raise HarnessError(f"the bound {kernel} kernel takes no {', '.join(unsupported)}")
