"""The model gates that run the same rows in two ways, such as padded and packed.

What trains is what is scored: a saved adapter gives the bits of the model that it came from.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from attrs import evolve
from torch import Tensor

from harness.data.batches import collate
from harness.data.rows import COMPLETION, PLACES_AT_ONCE, Row
from harness.errors import one_line
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Report, fault, relative_difference
from harness.gates.model import setup
from harness.gates.model.choices import held_choices
from harness.gates.model.setup import BOUNDS, CLASSES, adapted_model, bound_kernels, draw_rows
from harness.identity.adapter import Note
from harness.models.heads import ModelWithHead, NextToken
from harness.training.lora import load_adapter, save_adapter, trainable
from harness.training.recompute import layers_of, recompute_layers, set_recomputing
from harness.training.step import loss_and_gradient, train_step
from harness.training.targets import lora_targets

_IGNORED = -100
_ROW_LENGTH, _BETWEEN_ANSWERS = 110, ((30, 38), (70, 71))
# Few, some and many tokens take different tilings of the fused kernel.
_BATCHES = ((5, 9), (37, 64, 9, 120), (700, 401, 1000))
_LR, _SHARED = 1e-3, 37
# Under a conv's window, past attention's, and on and across a chunk's end.
_NEIGHBOURS = (23, 2, 71, 1, 64, 5, 130, 9)


def padding(variant: Variant) -> Report:
    model, rows = adapted_model(variant), draw_rows(71, 23, 5)
    with bound_kernels(variant, backward=False), torch.no_grad():
        alone, padded = setup.all_logits(model, rows[1:2])[0], setup.all_logits(model, rows)[1]
        tokens = collate(rows[1:2], variant.device).tokens
        last = model.backbone(input_ids=tokens, use_cache=False).last_hidden_state[0, -1]
        unpooled = torch.cat(list(model.heads(last).values()))
    bound = BOUNDS[variant.precision].padding
    return _compared(
        ("logits of the padded row", padded, alone, bound),
        ("logits of the pooled token", alone, unpooled, bound),
    )


def packing(variant: Variant) -> Report:
    """Rows shorter than the conv's window, and across a chunk's end, see nothing of each other."""
    model, bounds = adapted_model(variant), BOUNDS[variant.precision]
    rows = draw_rows(23, 2, 71, 1, 5)
    with bound_kernels(variant):
        with torch.no_grad():
            alone = torch.cat([setup.all_logits(model, [row]) for row in rows])
            together = setup.all_logits(model, rows, packed=True)
        padded, packed = (
            loss_and_gradient(model, [rows], packed=each)[1][: setup.count_factors(model)]
            for each in (False, True)
        )
    return _compared(
        ("logits of the packed rows", together, alone, bounds.padding),
        ("LoRA gradients", packed, padded, bounds.split),
    )


@torch.no_grad()
def leak(variant: Variant) -> Report:
    """Other tokens in a row's neighbours change no bit of its logits, at any of its tokens."""
    model, rows, others = adapted_model(variant), draw_rows(*_NEIGHBOURS), draw_rows(*_NEIGHBOURS)

    def logits(rows: Sequence[Row]) -> tuple[Tensor, ...]:
        batch = collate(rows, variant.device, packed=True)
        every = torch.arange(sum(_NEIGHBOURS), device=variant.device)
        by_head = model(batch.tokens, every, batch.packing)
        return torch.cat(list(by_head.values()), dim=1).split(_NEIGHBOURS)

    pairs, figures = {}, []
    with held_choices(blocks=False) as held, bound_kernels(variant, backward=False):
        first = logits(rows)
        held.is_frozen = True  # the size of an expert's share decides how its product is summed
        for kept in (0, 1):
            mixed = [(rows if n % 2 == kept else others)[n] for n in range(len(rows))]
            for number, (before, after) in enumerate(zip(first, logits(mixed), strict=True)):
                name = f"logits of row {number + 1}"
                if number % 2 == kept:
                    pairs[name] = (before, after)
                elif len(before) > 2 and torch.equal(before, after):
                    figures.append(fault(name, "they do not depend on the row's own tokens"))
    return Report([*setup.same_bits(pairs, "the run with other neighbours").figures, *figures])


@torch.no_grad()
def causality(variant: Variant) -> Report:
    """Other tokens later in a row change no bit of the earlier logits, as they could by a grid."""
    model, (row, other) = adapted_model(variant), draw_rows(45, 45)
    changed = evolve(row, tokens=[*row.tokens[:_SHARED], *other.tokens[_SHARED:]])
    with bound_kernels(variant, backward=False):
        first, second = (
            model.hidden(collate([x], variant.device).tokens)[0] for x in (row, changed)
        )
    if torch.equal(first[_SHARED:], second[_SHARED:]):
        return Report([fault("hidden states", "they do not depend on the row's tokens")])
    pairs = {"earlier hidden states": (first[:_SHARED], second[:_SHARED])}
    return setup.same_bits(pairs, "the row with another ending")


def recomputing(variant: Variant, dropout: float = 0.1) -> Report:
    """No way of recomputing changes a bit, dropout included; and that dropout is there."""
    model, parts = adapted_model(variant, dropout), [draw_rows(20, 9)]
    with bound_kernels(variant):
        _, kept = loss_and_gradient(model, parts, packed=True, stream="gate")
        _, other = loss_and_gradient(model, parts, packed=True, stream="another")
        recompute_layers(model)
        _, again = loss_and_gradient(model, parts, packed=True, stream="gate")
        # As under a memory budget. Every kind of layer has its cheap parts among the later ones.
        layers = range(len(layers_of(model)))
        set_recomputing(model, ["selective" if layer else "full" for layer in layers])
        _, budgeted = loss_and_gradient(model, parts, packed=True, stream="gate")
    if dropout and torch.equal(kept, other):
        return Report([fault("gradients", "another dropout gives the same ones, so there is none")])
    pairs = {"gradients": (kept, again), "gradients under a budget": (kept, budgeted)}
    return setup.same_bits(pairs, "the recomputed layers")


def completion_loss(variant: Variant) -> Report:
    """Against the language model's own logits and loss: some scale or cap their output layer's."""
    base, bounds = setup.tiny_base(variant, head=True), BOUNDS[variant.precision]
    model = adapted_model(variant, base=base)
    # Enough tokens that the loss is taken in pieces.
    drawn = draw_rows(*(_ROW_LENGTH - index for index in range(PLACES_AT_ONCE // 90)))
    rows = [Row(row.tokens, {}, start=1 + index) for index, row in enumerate(drawn)]
    rows[-1] = evolve(rows[-1], masked=_BETWEEN_ANSWERS)
    with bound_kernels(variant):
        loss, gradient = loss_and_gradient(model, [rows], packed=True)
        with torch.no_grad():
            logits = setup.all_logits(model, rows[:1])
    tokens, labels = _for_transformers(rows, variant.device)
    with setup.as_shipped(model, base.family):
        own = base.model(input_ids=tokens, labels=labels, use_cache=False)
        expected = torch.autograd.grad(own.loss, list(trainable(model).values()))
    return _compared(
        (f"logits of the {COMPLETION}", logits, own.logits[0, :-1], bounds.logits),
        ("loss", loss, own.loss, bounds.padding),
        ("LoRA gradients", gradient, torch.cat([x.flatten() for x in expected]), bounds.split),
    )


def _for_transformers(rows: Sequence[Row], device: str) -> tuple[Tensor, Tensor]:
    tokens = torch.zeros(len(rows), _ROW_LENGTH, dtype=torch.long)
    labels = torch.full_like(tokens, _IGNORED)
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)] = torch.tensor(row.tokens)
        labels[index, row.start : len(row.tokens)] = torch.tensor(row.tokens[row.start :])
        for start, end in row.masked:
            labels[index, start:end] = _IGNORED
    return tokens.to(device), labels.to(device)


def _compared(*pairs: tuple[str, Tensor, Tensor, float]) -> Report:
    return Report(relative_difference(*pair) for pair in pairs)


def save_and_load(variant: Variant) -> Report:
    model, rows = adapted_model(variant), draw_rows(37, 9)
    with tempfile.TemporaryDirectory() as folder:
        base = setup.tiny_base(variant, head=True)
        save_adapter(model, Path(folder), Note(root=base.root))
        try:
            loaded = load_adapter(base, Path(folder), CLASSES)
        except RuntimeError as error:
            return Report([fault("adapter", one_line(error))])
    with bound_kernels(variant, backward=False), torch.no_grad():
        logits = setup.all_logits(model, rows), setup.all_logits(loaded, rows)
    return setup.same_bits({"logits": logits}, "the loaded adapter")


def same_as_scored(variant: Variant, *, generates: bool) -> Report:
    """With the fused layer in training and in scoring. Routed experts have no such layer."""
    if targets := variant.bench.training.targets:
        linear = lora_targets(setup.tiny_base(variant), targets).modules
        training = evolve(variant.bench.training, targets=tuple(linear) or None)
        variant = evolve(variant, bench=evolve(variant.bench, training=training))
    batches = [_draw(lengths, generates) for lengths in _BATCHES]
    base = setup.tiny_base(variant, head=True) if generates else None
    trained = adapted_model(variant, base=base)
    optimizer = setup.make_optimizer(variant, trained, _LR)
    with bound_kernels(variant):
        # After a step, so that a forward on factors packed before it would show.
        train_step(trained, optimizer, batches[:1], packed=True)
        found = _logits(trained, batches)
    chosen = variant.bench.family.backends("fla", variant.device, variant.precision)
    scored = _installed(variant, trained, generates)
    with bound_kernels(variant, chosen, backward=False), torch.no_grad():
        expected = _logits(scored, batches)
    return setup.same_bits(
        {name: (found[name], expected[name]) for name in found}, "the installed adapter"
    )


def _draw(lengths: tuple[int, ...], generates: bool) -> list[Row]:
    rows = draw_rows(*lengths)
    return [Row(row.tokens, {}, start=2) for row in rows] if generates else rows


def _logits(model: ModelWithHead, batches: list[list[Row]]) -> dict[str, Tensor]:
    return {
        f"logits of {len(rows)} {'packed' if packed else 'padded'} rows": (
            setup.all_logits(model, rows, packed=packed).detach().cpu()
        )
        for rows in batches
        for packed in (False, True)
    }


def _installed(variant: Variant, trained: ModelWithHead, generates: bool) -> ModelWithHead:
    """Through the saved folder and onto a fresh base, as `evaluate` does it."""
    from harness.adapters import install_adapter  # with PEFT, which a kernel's gate never needs

    base = setup.tiny_base(variant, head=generates)
    output: Any = base.model.get_output_embeddings() if generates else None
    wide = [name for name, module in base.model.named_modules() if module is output]
    labels = {} if generates else {head: [*map(str, range(n))] for head, n in CLASSES.items()}
    with tempfile.TemporaryDirectory() as folder:
        save_adapter(trained, Path(folder), Note(labels=labels, root=base.root))
        installed = install_adapter(base.model, folder, fused=True, fp32_outputs=wide)
    return ModelWithHead(base.backbone, installed.heads or NextToken.on(base.model))
