"""The KV, conv and recurrent caches of a batch that is being decoded.

The bound kernels keep them, so the model itself runs as it does in training. The first pass takes
the right-padded prompts through the usual kernels, and each later one takes one token a row.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from harness.errors import HarnessError
from harness.kernels.portable import attention as portable
from harness.kernels.portable.mode import is_portable

_BLOCK = 128
"""Keys and values grow by this many tokens at a time, so that few CUDA graphs are needed."""


class Cache:
    """Layers are told apart by the order of their calls. Tensors are (rows, time, ...)."""

    def __init__(self, lengths: Sequence[int], device: torch.device | str) -> None:
        self.positions = torch.tensor(lengths, device=device)
        """Of each row's next token."""
        self._longest, self._room = max(lengths), _round_up(max(lengths) + 1)
        self.is_filled = False
        self._keys_and_values: list[Tensor] = []
        self._states: list[Tensor] = []
        self._next_states: list[Tensor] = []

    @property
    def shape(self) -> tuple[int, int]:
        """While this stays the same, so does the memory that a step reads."""
        return len(self.positions), self._room

    def end_prompts(self) -> None:
        if not (self._keys_and_values or self._states):
            raise HarnessError("this model does not pass a cache on to its layers")
        self.is_filled = True

    def begin_step(self) -> None:
        """Until `end_step`, running the step again gives the same result."""
        self._next_keys_and_values, self._next_states = iter(self._keys_and_values), []
        slots = torch.arange(self._room, device=self.positions.device)
        self._ages = (self.positions[:, None] - slots)[:, None, None]
        self._visible = self._ages >= 0
        self._rows = torch.arange(len(self.positions), device=self.positions.device)

    def end_step(self, moving: Tensor) -> None:
        """Only the `moving` rows go to their next position, so none outruns the model's."""
        for state, new in zip(self._states, self._next_states, strict=True):
            state.copy_(new)
        self.positions += moving
        self._longest += 1
        if self._longest == self._room:
            self._room += _BLOCK
            for index, held in enumerate(self._keys_and_values):
                self._keys_and_values[index] = functional.pad(held, (0, 0, 0, _BLOCK))

    def keep(self, rows: Sequence[int]) -> None:
        chosen = torch.tensor(rows, device=self.positions.device)
        self.positions = self.positions[chosen]
        for held in (self._keys_and_values, self._states):
            for index, tensor in enumerate(held):
                held[index] = tensor[chosen]

    def history(self, x: Tensor) -> Tensor:
        """Keep these keys or values. Gives all so far, as (rows, heads, room, size)."""
        if not self.is_filled:
            held = functional.pad(x.transpose(1, 2), (0, 0, 0, self._room - x.shape[1]))
            self._keys_and_values.append(held)
        else:
            held = next(self._next_keys_and_values)
            held[self._rows, :, self.positions] = x[:, 0]
        return held

    def attend(
        self,
        whole: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        cap: float | None = None,
    ) -> Tensor:
        keys, values = self.history(k), self.history(v)
        if not self.is_filled:
            return whole(q, k, v)
        visible = self._visible & (self._ages < window) if window else self._visible
        # The query heads that share a key head go where several queries would.
        grouped = q[:, 0].unflatten(1, (k.shape[2], -1))
        if cap:
            scores = cap * (grouped.float() @ keys.float().mT * q.shape[-1] ** -0.5 / cap).tanh()
            mixed = scores.where(visible, -torch.inf).softmax(-1).to(v.dtype) @ values
        elif is_portable():
            mixed = portable.attend(grouped, keys, values, visible.logical_not())
        else:
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, visible)
        return mixed.flatten(1, 2)[:, None]

    def convolve(
        self, whole: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The short causal conv, with SiLU."""
        total = self._window_sum(x, weight, bias)
        return whole(x) if total is None else functional.silu(total).to(x.dtype)

    def gated_conv(
        self, whole: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        before, after, inputs = x.chunk(3, dim=-1)
        total = self._window_sum(before * inputs, weight, bias)
        return whole(x) if total is None else after * total.to(x.dtype)

    def delta_rule(
        self, whole: Callable[..., tuple[Tensor, Tensor]], *qkv: Tensor, g: Tensor, beta: Tensor
    ) -> Tensor:
        """GDN or KDA. The state is (rows, value heads, key size, value size), in FP32."""
        if not self.is_filled:
            # With no decay and nothing written, padding leaves the state as it is.
            output, state = whole(*qkv, self._without_padding(g), self._without_padding(beta))
            self._states.append(state)
            return output
        v = qkv[2][:, 0, :, None].float()
        q, k = (_for_each(_unit(x[:, 0, :, None].float()), v.shape[1]) for x in qkv[:2])
        state = self._state() * g.reshape(*v.shape[:2], -1, 1).exp()
        state = state.addcmul(k.mT, (v - k @ state) * beta[:, 0, :, None, None])
        self._next_states.append(state)
        return (q @ state * q.shape[-1] ** -0.5).transpose(1, 2).to(qkv[2].dtype)

    def ssd(
        self, whole: Callable[..., tuple[Tensor, Tensor]], x: Tensor, dt: Tensor, *rest: Tensor
    ) -> Tensor:
        """Mamba-2's scan. Its state is (rows, heads, state size, size), in FP32."""
        if not self.is_filled:
            output, state = whole(x, self._without_padding(dt), *rest)
            self._states.append(state)
            return output
        B, C = (_for_each(shared[:, 0, :, None].float(), x.shape[2]) for shared in rest[:2])
        A, D = (weight[:, None, None] for weight in rest[2:])
        step, value = dt[:, 0, :, None, None], x[:, 0, :, None].float()
        state = (self._state() * (step * A).exp()).addcmul(B.mT, step * value)
        self._next_states.append(state)
        return (C @ state + D * value).transpose(1, 2).to(x.dtype)

    def _window_sum(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """None for the prompts. A conv's state is each row's last few inputs."""
        held = weight.shape[1] - 1
        if not self.is_filled:
            last = self.positions[:, None] + torch.arange(held, device=x.device)
            self._states.append(
                functional.pad(x, (0, 0, held, 0)).take_along_dim(last[..., None], 1)
            )
            return None
        window = torch.cat([self._state(), x], dim=1)
        self._next_states.append(window[:, 1:])
        total = (window.float() * weight.T).sum(1, keepdim=True)
        return total if bias is None else total + bias

    def _without_padding(self, x: Tensor) -> Tensor:
        real = torch.arange(x.shape[1], device=x.device) < self.positions[:, None]
        return x.where(real.view(*real.shape, *[1] * (x.ndim - 2)), 0)

    def _state(self) -> Tensor:
        return self._states[len(self._next_states)]


def _unit(x: Tensor) -> Tensor:
    """Normed as fla norms queries and keys."""
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _for_each(x: Tensor, heads: int) -> Tensor:
    """From one for each group of heads to one for each head."""
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _round_up(length: int) -> int:
    return -(-length // _BLOCK) * _BLOCK
