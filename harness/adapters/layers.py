"""Delta layers: a base layer's product and a low-rank delta, summed in FP32 and rounded once."""

from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.adapters.kinds import factor_shapes, kind_of, matrix
from harness.config import Arithmetic
from harness.errors import UsageError
from harness.kernels.ops import delta_fused
from harness.kernels.ops.delta import Factors, composed, full_fp32


class DeltaLayer(nn.Module):
    """Reads its base layer's tensors at each call, and never owns, copies or changes them.

    Without factors it is the base's product alone, under the same rule of one rounding.
    """

    a: Tensor | None
    b: Tensor | None
    b_bias: Tensor | None
    base: Any

    def __init__(
        self,
        base: Any,
        a: Tensor | None = None,
        b: Tensor | None = None,
        scale: float = 1.0,
        *,
        b_bias: Tensor | None = None,
        arithmetic: Arithmetic = "native",
        fused: bool = False,
        fp32_output: bool = False,
    ) -> None:
        super().__init__()
        self._require_fit(base, a, b, arithmetic)
        vars(self)["base"] = base  # not a child: the base layer may hold this one as its child
        self.scale, self.arithmetic, self.fused = scale, arithmetic, fused
        self.fp32_output = fp32_output
        self.enabled = True
        self.adds_bias = True
        self.calls = self.fused_products = 0
        self._derived: tuple[object, list[Tensor]] | None = None
        # Tensors made in inference mode have no version counter to watch.
        with torch.inference_mode(False):
            for name, tensor in (("a", a), ("b", b), ("b_bias", b_bias)):
                own = None if tensor is None else _own_copy(tensor, matrix(base).device)
                self.register_buffer(name, own, persistent=False)

    @property
    def nbytes(self) -> int:
        """What it holds beyond the base: the factors, and whatever it has derived from them."""
        derived = self._derived[1] if self._derived else []
        return sum(tensor.nbytes for tensor in (*self.buffers(), *derived))

    def drop_derived(self) -> None:
        self._derived = None

    def extra_repr(self) -> str:
        rank = 0 if self.a is None else self.a.shape[-2]
        return f"rank={rank}, scale={self.scale:g}, arithmetic={self.arithmetic}"

    def _require_fit(self, base: Any, a: Tensor | None, b: Tensor | None, arithmetic: str) -> None:
        if arithmetic not in get_args(Arithmetic):
            raise UsageError(f"arithmetic must be native, peft or merged, not {arithmetic!r}")
        if not isinstance(self, LAYER_FOR.get(kind_of(base), ())):
            raise UsageError(f"a {type(self).__name__} cannot adapt a {type(base).__name__}")
        if a is None and b is None:
            return
        found = tuple(tuple(getattr(factor, "shape", ())) for factor in (a, b))
        expected = factor_shapes(base, found[0][-2] if len(found[0]) > 1 else 1)
        if found != expected:
            raise UsageError(f"the factors have shapes {found}, and this layer needs {expected}")

    def _factors(self) -> Factors | None:
        a, b = self._buffers["a"], self._buffers["b"]
        return (
            Factors(a, b, self.scale) if self.enabled and a is not None and b is not None else None
        )

    def _derive(self, factors: Factors, make: Any) -> list[Tensor]:
        """Made once, and again whenever one of its sources has changed."""
        sources = [factors.a, factors.b, *([self.base.weight] * (self.arithmetic == "merged"))]
        stamp = (factors.scale, *map(stamp_tensor, sources))
        if self._derived is None or self._derived[0] != stamp:
            with full_fp32(factors.a.device):
                self._derived = (stamp, make())
        return self._derived[1]

    @torch.no_grad()
    def add_as_peft(self, y: Tensor, x: Tensor) -> Tensor:
        """Add the delta of `x` to the base layer's own output, which is rounded already."""
        if (factors := self._factors()) is None:
            return y
        if kind_of(self.base) == "embedding":
            delta = functional.embedding(x, factors.a.T) @ factors.b.T * factors.scale
            return (y + delta * getattr(self.base, "embed_scale", 1)).to(y.dtype)
        delta = functional.linear(functional.linear(x.float(), factors.a), factors.b, self.b_bias)
        return (y + delta * factors.scale).to(y.dtype)

    def _merged(self, factors: Factors) -> Tensor:
        def merge() -> list[Tensor]:
            weight = matrix(self.base)
            delta = (factors.b @ factors.a * factors.scale).view(weight.shape)
            if kind_of(self.base) == "embedding":
                delta = delta.to(weight.dtype)  # as PEFT does, for embeddings only
            return [torch.add(weight, delta, out=torch.empty_like(weight))]

        return self._derive(factors, merge)[0]


class DeltaLinear(DeltaLayer):
    """For an nn.Linear, or GPT-2's transposed Conv1D. `a` is (rank, in) and `b` is (out, rank)."""

    def forward(
        self, x: Tensor, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None
    ) -> Tensor:
        """`out_dtype=torch.float32` skips the rounding. `out` is filled and returned."""
        vars(self)["calls"] += 1  # a module's own setattr takes as long as a small kernel
        shape = self._output_shape(x)
        if out is None:
            dtype = out_dtype or (torch.float32 if self.fp32_output else x.dtype)
            out = x.new_empty(shape, dtype=dtype)
        else:
            _require_buffer(out, shape, out_dtype or out.dtype, x)
        if out.dtype not in (torch.bfloat16, torch.float32):
            raise UsageError(f"a delta layer gives BF16 or FP32, not {out.dtype}")
        if out.numel():
            self._fill(x, out)
        return out

    def _output_shape(self, x: Tensor) -> tuple[int, ...]:
        outputs, inputs = matrix(self.base).shape
        if x.shape[-1:] != (inputs,):
            raise UsageError(f"the input has shape {list(x.shape)}, and must end in {inputs}")
        return (*x.shape[:-1], outputs)

    def _fill(self, x: Tensor, out: Tensor) -> None:
        if x.ndim != 2:
            x, out = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
        if self.arithmetic == "native":
            self._project(x, matrix(self.base), self._factors(), self._bias(), out)
        else:
            out.copy_(self._as_served(x))

    def _bias(self) -> Tensor | None:
        if not self.adds_bias:
            return None
        bias, own = self.base.bias, self._buffers["b_bias"]
        if own is None or not self.enabled:
            return bias
        return own.flatten() * self.scale + (0 if bias is None else bias)

    def _project(
        self,
        x: Tensor,
        weight: Tensor,
        factors: Factors | None,
        bias: Tensor | None,
        out: Tensor,
        group: int | None = None,
    ) -> None:
        # A trained FP32 weight, or an FP32 input, is not for BF16 matrix units.
        if not (self.fused and x.dtype == weight.dtype == torch.bfloat16):
            if factors is not None and group is not None:
                factors = Factors(factors.a[group], factors.b[group], factors.scale)
            composed(x, weight, factors, bias, out)
            return
        vars(self)["fused_products"] += 1
        packed = None
        if factors is not None:
            halves = self._derive(factors, lambda: delta_fused.pack(factors, x.dtype))
            a, b = halves if group is None else (half[group] for half in halves)
            packed = Factors(a, b, factors.scale)
        delta_fused.fused(x, weight, packed, bias, out)

    @torch.no_grad()
    def _as_served(self, x: Tensor) -> Tensor:
        """What PEFT computes, unmerged or merged, operation for operation."""
        factors = self._factors()
        if factors is not None and self.arithmetic == "merged":
            bias = self._bias()
            bias = None if bias is None else bias.to(x.dtype)
            return functional.linear(x, self._merged(factors), bias)
        return self.add_as_peft(functional.linear(x, matrix(self.base), self.base.bias), x)


class GroupedDeltaLinear(DeltaLinear):
    """For a block-diagonal nn.Linear with `n_groups`: (..., groups, in) to (..., groups, out).

    `a` is (groups, rank, in) and `b` is (groups, out, rank): a pair for each group.
    """

    def _output_shape(self, x: Tensor) -> tuple[int, ...]:
        groups, (outputs, inputs) = self.base.n_groups, self.base.weight.shape
        if x.shape[-2:] != (groups, inputs):
            raise UsageError(
                f"the input has shape {list(x.shape)}, and must end in {groups}, {inputs}"
            )
        return (*x.shape[:-1], outputs // groups)

    def _fill(self, x: Tensor, out: Tensor) -> None:
        if self.arithmetic != "native":
            raise UsageError("PEFT has no grouped layer, so it has only the native arithmetic")
        x, out = x.reshape(-1, *x.shape[-2:]), out.view(-1, *out.shape[-2:])
        groups, factors, bias = x.shape[1], self._factors(), self._bias()
        biases = [None] * groups if bias is None else bias.chunk(groups)
        for group, weight in enumerate(self.base.weight.chunk(groups)):
            self._project(x[:, group], weight, factors, biases[group], out[:, group], group)


class DeltaEmbedding(DeltaLayer):
    """`a` is (rank, vocabulary) and `b` is (width, rank), as PEFT stores them."""

    def forward(self, tokens: Tensor) -> Tensor:
        self.calls += 1
        factors, weight = self._factors(), self.base.weight
        if factors is not None and self.arithmetic == "merged":
            return functional.embedding(tokens, self._merged(factors).T)
        with full_fp32(tokens.device):
            rows = functional.embedding(tokens, weight)
            if factors is not None:
                rows = rows + functional.embedding(tokens, factors.a.T) @ factors.b.T * self.scale
        return rows.to(torch.float32 if self.fp32_output else weight.dtype)


LAYER_FOR: dict[Any, type[DeltaLayer]] = {
    "linear": DeltaLinear,
    "transposed": DeltaLinear,
    "grouped": GroupedDeltaLinear,
    "embedding": DeltaEmbedding,
}


def stamp_tensor(tensor: Tensor) -> tuple[int, int]:
    """Moves when the tensor is written through autograd's books, or given other memory."""
    return tensor.data_ptr(), -1 if tensor.is_inference() else tensor._version


def _own_copy(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32, device=device).copy_(tensor.detach())


def _require_buffer(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype, x: Tensor) -> None:
    if (out.shape, out.dtype, out.device) != (shape, dtype, x.device) or not out.is_contiguous():
        raise UsageError(f"out must be a contiguous {dtype} tensor {list(shape)} on {x.device}")
    if out.numel() and out.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        raise UsageError("out must not share its memory with the input")
