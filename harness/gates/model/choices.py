"""A model's discrete choices: the experts of a token, and the blocks that sparse attention reads.

Rounding may flip a near tie, and change a token's output by far more than any bound. So the gates
that compare two ways of computing hold the choices fixed, and one gate checks them apart.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from attrs import define
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from harness.config import TINY_VOCABULARY
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Report, relative_difference
from harness.gates.model import setup
from harness.gates.model.setup import BOUNDS, bound_kernels, draw_rows
from harness.kernels import routing, sparse_attention
from harness.kernels.experts import is_experts
from harness.kernels.patching import replaced

_MOST_OPTIONS = 1024


@define
class Held:
    tokens: Tensor | None = None
    """Those that the choices follow: the model's latest input."""
    is_frozen: bool = False
    """They then stay as they are, whatever the model is given."""

    def see(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_input = isinstance(module, nn.Embedding) and module.num_embeddings == TINY_VOCABULARY
        if is_input and not self.is_frozen:
            self.tokens = inputs[0]

    def merit(self, found: Tensor, keys: Tensor | None = None) -> Tensor:
        """By the token for experts, and by its position for blocks. What is barred stays so."""
        if keys is None and self.tokens is not None:
            if found.shape[:-1] == (self.tokens.numel(),):
                keys = self.tokens.flatten()
            elif found.shape[:-1] == self.tokens.shape:
                keys = torch.arange(found.shape[1], device=found.device)
        if keys is None:
            return found
        drawn = _table(found.device)[keys % TINY_VOCABULARY, : found.shape[-1]]
        return drawn.where(found > -torch.inf, -torch.inf)


@cache
def _table(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.rand(TINY_VOCABULARY, _MOST_OPTIONS, generator=generator, dtype=torch.float32)
    return (drawn * 4096).floor().mul(_MOST_OPTIONS).add(torch.arange(_MOST_OPTIONS)).to(device)


@contextmanager
def held_choices(*, blocks: bool = True) -> Iterator[Held]:
    """For our kernels, and for transformers' code, which chooses with `topk`."""
    held, topk, choose, rank = Held(), torch.topk, routing.choose, sparse_attention.rank_blocks

    def held_topk(found: Tensor, k: int, dim: int = -1, **options: Any) -> Any:
        if dim not in (-1, found.ndim - 1):
            return topk(found, k, dim, **options)
        chosen = topk(held.merit(found), k, **options).indices
        return torch.return_types.topk((found.gather(-1, chosen), chosen))

    def held_rank(merit: Tensor, positions: Tensor) -> Tensor:
        return rank(held.merit(merit, positions) if blocks else merit, positions)

    with (
        register_module_forward_pre_hook(held.see),
        replaced(torch, topk=held_topk),
        replaced(Tensor, topk=held_topk),
        replaced(routing, choose=lambda merit, count: choose(held.merit(merit), count)),
        replaced(sparse_attention, rank_blocks=held_rank),
    ):
        yield held


def holding(case: Callable[[Variant], Report]) -> Callable[[Variant], Report]:
    def run(variant: Variant) -> Report:
        with held_choices():
            return case(variant)

    return run


@torch.no_grad()
def same_choices(variant: Variant) -> Report:
    """Each layer that chooses, against transformers' on the very same input, with nothing held."""
    base, calls = setup.tiny_base(variant), {}
    choosers = {
        name: module
        for name, module in base.backbone.named_modules()
        if hasattr(module, "indexer") or any(map(is_experts, module.children()))
    }
    tokens = torch.tensor([draw_rows(60)[0].tokens], device=variant.device)
    with bound_kernels(variant, backward=False), ExitStack() as hooks:
        for name, module in choosers.items():
            note = module.register_forward_hook(
                lambda _, *call, name=name: calls.update({name: call}), with_kwargs=True
            )
            hooks.enter_context(note)
        base.backbone(input_ids=tokens, use_cache=False)
    figures, bound = [], BOUNDS[variant.precision].padding
    with base.family.as_shipped(base.model):
        for name, (arguments, given, found) in calls.items():
            expected = choosers[name](*arguments, **given)
            figures.append(relative_difference(name, found[0], expected[0], bound))
    return Report(figures)
