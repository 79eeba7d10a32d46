"""Load a base exactly, and say which one it is."""

from pathlib import Path

import torch

from harness.errors import UsageError
from harness.identity.artifacts import identify_cached
from harness.kernels.qwen import silence_cpu_warning

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load_base(folder: Path, device: str, precision: str = "bf16") -> torch.nn.Module:
    """The frozen base. For FP32 work the stored BF16 weights are upcast, which is exact."""
    from transformers import AutoModel
    from transformers.utils import logging

    logging.disable_progress_bar()
    silence_cpu_warning()
    model, report = AutoModel.from_pretrained(
        folder, dtype=DTYPES[precision], use_safetensors=True, output_loading_info=True
    )
    # transformers only warns, and leaves a weight that it did not find randomly initialised.
    if problems := [f"{kind}: {sorted(names)}" for kind, names in report.items() if names]:
        raise UsageError(f"the base in {folder.name} did not load whole: {'; '.join(problems)}")
    return model.requires_grad_(False).to(device)


def base_identity(folder: Path, tokenizer: Path) -> dict[str, str]:
    return {
        "weights": identify_cached(folder)["weights"],
        "config": identify_cached(folder / "config.json")["sha256"],
        "tokenizer": identify_cached(tokenizer)["sha256"],
    }
