"""The kernels as a model's layers call them: on padded rows, on packed rows, or from a cache.

`given` has the keywords that the model passed on to the layer, among them `packing` and `decoding`.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from harness.errors import HarnessError
from harness.kernels import attention, backends, experts, mamba2, routing
from harness.kernels import sparse_attention as sparse
from harness.kernels.backends import Function
from harness.kernels.cache import Cache
from harness.kernels.ops import conv_fused, pointwise
from harness.kernels.packing import Packing, by_rows
from harness.kernels.usage import Usage

_WHOLE_ROWS = ("attention_mask", "cache", "cache_params", "past_key_values", "cu_seq_lens_q")


class Bound:
    def __init__(self, usage: Usage, device: str) -> None:
        """The back ends are found now, before a family puts these methods in their place."""
        self.usage = usage
        chosen = {name: backend for name, backend in usage.backends.items() if backend != "fused"}

        def found(**makers: Callable[[str, str], Function]) -> dict[str, Function]:
            return {key: make(chosen[key], device) for key, make in makers.items() if key in chosen}

        self._packed = found(
            gdn=backends.packed_gdn, kda=backends.packed_kda, ssd=mamba2.packed_ssd
        )
        self._padded = found(
            gdn=backends.gdn,
            kda=backends.kda,
            conv=backends.conv,
            gated_conv=backends.gated_conv,
            ssd=mamba2.ssd,
            gated_norm=mamba2.gated_norm,
        )

    @property
    def attention_kernel(self) -> str:
        return "capped_attention" if "capped_attention" in self.usage.backends else "attention"

    def attention(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **given: Any
    ) -> tuple[Tensor, None]:
        """This and the next three have the signatures of transformers' functions."""
        kernel = self.attention_kernel
        backend, cache, packing = self._begin(kernel, given)
        given |= {"mask": attention_mask, "dropout": given.get("dropout") or None}
        refuse_options(kernel, given, "mask", "dropout", "s_aux", "position_bias", "indices")
        if not getattr(layer, "is_causal", True):
            raise HarnessError("the bound attention kernel is causal, and this model's is not")
        factor = (given.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
        if not math.isclose(factor, 1):
            q = q * factor
        if kernel == "attention":
            refuse_options(kernel, given, "softcap")
        options = {"cap": given["softcap"]} if kernel == "capped_attention" else {}
        window = given.get("sliding_window")
        if window and window < (packing.longest if packing else q.shape[2]):
            options["window"] = window
        inputs = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        if packing:
            return attention.packed_attention(backend)(packing, *inputs, **options), None
        padded = partial(attention.time_major_attention(backend), **options)
        if cache:
            return cache.attend(padded, *inputs, window=window, cap=options.get("cap")), None
        return padded(*inputs), None

    def gdn(self, *qkv: Tensor, g: Tensor, beta: Tensor, **given: Any) -> tuple[Tensor, None]:
        return self._delta_rule("gdn", qkv, g, beta, given), None

    def kda(self, *qkv: Tensor, g: Tensor, beta: Tensor, **given: Any) -> tuple[Tensor, None]:
        return self._delta_rule("kda", qkv, g, beta, given), None

    def conv(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
        """`x` is (rows, channels, T)."""
        backend, cache, packing = self._begin("conv", given)
        if given.get("activation") != "silu":
            raise HarnessError(f"the conv is gated with SiLU, not {given.get('activation')}")

        def whole(rows: Tensor, positions: Tensor | None = None) -> Tensor:
            if backend == "fused":
                return conv_fused.split_conv(rows, weight, [len(weight)], positions, bias=bias)[0]
            return self._padded["conv"](rows, weight, bias=bias)[0]

        if cache:
            return cache.convolve(whole, x.mT, weight, bias).mT
        if packing and backend == "fused":
            return whole(x.mT, packing.positions).mT
        return by_rows(packing, whole, x.mT).mT

    def sparse_attention(
        self,
        qkv: tuple[Tensor, Tensor, Tensor],
        index: tuple[Tensor, Tensor],
        score: Callable[[Tensor, Tensor], Tensor],
        sizes: Mapping[str, Any],
        **given: Any,
    ) -> Tensor:
        """`score` gives the blocks' scores from the indexer's queries and keys, in `index`."""
        _, cache, packing = self._begin("sparse_attention", given)

        def whole(q: Tensor, k: Tensor, v: Tensor, *index: Tensor, **options: Any) -> Tensor:
            return sparse.sparse_attention(q, k, v, score(*index), **sizes, **options)

        if cache:
            k, v, keys = (cache.history(x).transpose(1, 2) for x in (*qkv[1:], index[1]))
            if cache.is_filled:
                return whole(qkv[0], k, v, index[0], keys, positions=cache.positions[:, None])
        return by_rows(packing, whole, *qkv, *index)

    def gated_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
        _, cache, packing = self._begin("gated_conv", given)
        whole = partial(self._padded["gated_conv"], weight=weight, bias=bias)
        return cache.gated_conv(whole, x, weight, bias) if cache else whole(x, packing=packing)

    def ssd(self, *inputs: Tensor, **given: Any) -> Tensor:
        _, cache, packing = self._begin("ssd", given)
        if packing:
            return self._packed["ssd"](packing, *inputs)
        padded = self._padded["ssd"]
        return cache.ssd(padded, *inputs) if cache else padded(*inputs)[0]

    def gated_norm(self, *inputs: Tensor, **options: Any) -> Tensor:
        return self.usage.counting("gated_norm", self._padded["gated_norm"])(*inputs, **options)

    def route(self, logits: Tensor, top_k: int, **rule: Any) -> tuple[Tensor, Tensor]:
        return self.usage.counting("routing", routing.route)(logits, top_k, **rule)

    def experts(self, *arguments: Any) -> Tensor:
        backend = self.usage.backends["experts"]
        return self.usage.counting("experts", experts.mix)(backend, *arguments)

    def norm(self, *arguments: Any, **options: Any) -> Tensor:
        return self.usage.counting("norm", pointwise.norm)(*arguments, **options)

    def residual_norm(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return self.usage.counting("norm", pointwise.residual_norm)(*arguments)

    def glu(self, gate: Tensor, x: Tensor, *, silu: bool) -> Tensor:
        return self.usage.counting("glu", pointwise.glu)(gate, x, silu=silu)

    def split_conv(self, *arguments: Any) -> tuple[Tensor, ...]:
        return self.usage.counting("conv", conv_fused.split_conv)(*arguments)

    def _delta_rule(
        self, kernel: str, qkv: tuple[Tensor, ...], g: Tensor, beta: Tensor, given: dict[str, Any]
    ) -> Tensor:
        _, cache, packing = self._begin(kernel, given)
        refuse_options(kernel, given, "initial_state", "cu_seqlens")
        if packing:
            return self._packed[kernel](packing, *qkv, g, beta)
        padded = self._padded[kernel]
        if cache:
            return cache.delta_rule(padded, *qkv, g=g, beta=beta)
        return padded(*qkv, g, beta)[0]

    def _begin(
        self, kernel: str, given: Mapping[str, Any]
    ) -> tuple[str, Cache | None, Packing | None]:
        """Counts the call. A step from a filled cache is no call of the back end."""
        cache: Cache | None = given.get("decoding")
        if not (cache and cache.is_filled):
            self.usage.count(kernel)
        return self.usage.backends[kernel], cache, given.get("packing")


def refuse_options(kernel: str, given: Mapping[str, Any], *names: str) -> None:
    if unsupported := [name for name in names if given.get(name) is not None]:
        raise HarnessError(f"the bound {kernel} kernel takes no {', '.join(unsupported)}")


def require_whole_rows(given: Mapping[str, Any]) -> None:
    """For a layer whose forward is ours: it knows no mask, and no cache of transformers'."""
    if unsupported := [name for name in _WHOLE_ROWS if given.get(name) is not None]:
        raise HarnessError(f"the bound layers take no {', '.join(unsupported)}")
