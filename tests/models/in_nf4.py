"""Bases in NF4 as transformers and bitsandbytes make them, and as harness does."""

import shutil

import pytest
import torch
import transformers as hf

from harness.kernels.nf4 import bitsandbytes
from harness.models.loading import load_base
from harness.models.placement import Placement
from harness.models.quantization import SENSITIVE

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def ours(folder, device="cpu", skip_modules=SENSITIVE, shards=None):
    return load_base(folder, head=True, placement=Placement(device, skip_modules, shards))


def theirs(folder, device="cpu", skip_modules=(), **options):
    bitsandbytes()
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16} | options
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True, llm_int8_skip_modules=["lm_head", *skip_modules], **settings
    )
    model = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=config, device_map=device
    )
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # or it would repack its weight at the first call
    return model


def save_quantized(folder, target, **options):
    """Gives the model that it saved."""
    model = theirs(folder, **options)
    model.save_pretrained(target)
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        shutil.copy(file, target)
    return model
