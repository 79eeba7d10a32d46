"""A model in NF4 has the bits of a plain one with the reference's dequantised weights.

So what the other model gates show of a plain model holds for it too.
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from harness.data.rows import Row
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Report
from harness.gates.model import setup
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.identity.adapter import Note
from harness.kernels.nf4 import BLOCK, is_nf4
from harness.kernels.references import dequantize_nf4, quantize_nf4
from harness.models.heads import ModelWithHead, NextToken
from harness.models.loading import Base
from harness.models.placement import Placement, replace_weights
from harness.models.quantization import SENSITIVE
from harness.training.lora import save_adapter
from harness.training.step import loss_and_gradient

_PLAIN = "the model with dequantised weights"


def same_training(variant: Variant) -> Report:
    rows, gradients = _rows(), []
    for base in _twins(variant):
        model = adapted_model(variant, base=base)
        with bound_kernels(variant):
            gradients.append(loss_and_gradient(model, [rows], packed=True)[1])
    return setup.same_bits({"LoRA gradients": (gradients[0], gradients[1])}, _PLAIN)


@torch.no_grad()
def same_scoring(variant: Variant) -> Report:
    from harness.adapters import install_adapter  # with PEFT, which a kernel's gate never needs

    rows, logits, trained = _rows(), list[Tensor](), setup.tiny_base(variant, head=True)
    is_fused = variant.backend == "fused"
    use = "fla" if is_fused else variant.backend
    chosen = variant.bench.family.backends(use, variant.device, variant.precision)
    with tempfile.TemporaryDirectory() as folder:
        save_adapter(adapted_model(variant, base=trained), Path(folder), Note(root=trained.root))
        for base in _twins(variant):
            install_adapter(base.model, folder, fused=is_fused)
            model = ModelWithHead(base.backbone, NextToken.on(base.model))
            with bound_kernels(variant, chosen, backward=False):
                logits.append(setup.all_logits(model, rows))
    return setup.same_bits({"logits": (logits[0], logits[1])}, _PLAIN)


def _rows() -> list[Row]:
    return [Row(row.tokens, {}, start=2) for row in draw_rows(37, 64, 9, 120)]


def _twins(variant: Variant) -> tuple[Base, Base]:
    quantized = setup.tiny_base(variant, head=True, placement=Placement(variant.device, SENSITIVE))
    plain = setup.tiny_base(variant, head=True)
    exact = {
        id(weight): dequantize_nf4(*quantize_nf4(weight, BLOCK)).view(weight.shape).to(weight.dtype)
        for name, weight in plain.model.named_parameters()
        if is_nf4(quantized.model.get_parameter(name))
    }
    replace_weights(plain.model, exact)
    return quantized, plain
