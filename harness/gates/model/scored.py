"""What trains is what is scored: a saved adapter gives the bits of the model that it came from."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.data.rows import Row
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Report, fault
from harness.gates.model import setup
from harness.gates.model.setup import CLASSES, adapted_model, bound_kernels, draw_rows
from harness.identity.note import Note
from harness.models.heads import ModelWithHead, NextToken
from harness.training.lora import load_adapter, save_adapter
from harness.training.step import make_optimizer, train_step

# Few, some and many tokens take different tilings of the fused kernel.
_BATCHES = ((5, 9), (37, 64, 9, 120), (700, 401, 1000))
_LR = 1e-3


def save_and_load(variant: Variant) -> Report:
    model, rows = adapted_model(variant), draw_rows(37, 9)
    with tempfile.TemporaryDirectory() as folder:
        base = setup.tiny_base(variant, head=True)
        save_adapter(model, Path(folder), Note(root=base.root))
        try:
            loaded = load_adapter(base, Path(folder), CLASSES)
        except RuntimeError as error:
            return Report([fault("adapter", " ".join(str(error).split()))])
    with bound_kernels(variant, backward=False), torch.no_grad():
        logits = setup.all_logits(model, rows), setup.all_logits(loaded, rows)
    return setup.same_bits({"logits": logits}, "the loaded adapter")


def same_as_scored(variant: Variant, *, generates: bool) -> Report:
    """With the fused layer in training and in scoring."""
    batches = [_draw(lengths, generates) for lengths in _BATCHES]
    base = setup.tiny_base(variant, head=True) if generates else None
    trained = adapted_model(variant, base=base)
    optimizer = make_optimizer(trained, _LR)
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
    return ModelWithHead(base.backbone, installed.heads or NextToken(output))
