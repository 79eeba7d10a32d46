"""Load a base for scoring: in BF16, with any tensor that is stored wider kept as it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from harness.adapters.attach import compute_in_fp32
from harness.adapters.selection import HEAD_NAMES
from harness.errors import AdapterRefused, UsageError
from harness.identity.weights import StoredTensor, locate_tensors, weight_files
from harness.kernels.qwen import silence_cpu_warning

_OTHER_FLOATS = ("F32", "F16")


def require_base_files(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} is not a model's folder: it has no config.json")
    if not any(folder.glob("*.safetensors")):
        raise UsageError(
            f"{folder} has no .safetensors file, and no pickle is read: load the model yourself, "
            "and save it with save_pretrained"
        )


def load_for_scoring(folder: Path, auto_class: str, *, round_base: bool, **options: Any) -> Any:
    """On the CPU. `options` go to transformers."""
    stored = locate_tensors(weight_files(folder))
    if not round_base and not any(tensor.dtype == "BF16" for tensor in stored.values()):
        kinds = ", ".join(sorted({tensor.dtype for tensor in stored.values()}))
        raise AdapterRefused(
            f"adapter refused: the base's matrices are stored as {kinds}, not BF16.\n"
            "  To score the base rounded to BF16, and have the receipt say so, pass --round-base."
        )
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what it would warn of is refused below
    silence_cpu_warning()
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            folder,
            dtype=torch.bfloat16,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{auto_class} cannot load {folder}: {cause}") from error
    unloaded = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if lacking := sorted(name for name in unloaded if _is_in_backbone(model, name)):
        raise UsageError(f"{folder} lacks {len(lacking)} of the base's tensors, as {lacking[0]}")
    if not round_base:
        _restore_types(model, stored)
    return model


def _is_in_backbone(model: Any, name: str) -> bool:
    """A head may come from the adapter, and `install_adapter` checks that it does."""
    if model.base_model is model:
        return True
    prefix = f"{model.base_model_prefix}."
    return name.startswith(prefix) and not name.startswith(f"{prefix}pooler.")


def _restore_types(model: Any, stored: Mapping[str, StoredTensor]) -> None:
    """Loading casts them all, as it does Qwen3.5's FP32 `A_log` and gated norm."""
    wide = {_bare(key, model): key for key, held in stored.items() if held.dtype in _OTHER_FLOATS}
    for name, parameter in model.named_parameters():
        key = wide.get(_bare(name, model))
        if key is None or stored[key].shape != list(parameter.shape):
            continue
        with safe_open(stored[key].path, "pt") as file:
            parameter.data = file.get_tensor(key).clone()
    for name, module in model.named_modules():
        if _needs_widening(module):
            compute_in_fp32(module, keep=name in HEAD_NAMES)


def _bare(name: str, model: Any) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.").removeprefix("language_model.")


def _needs_widening(module: nn.Module) -> bool:
    # Qwen3.5's own modules are written for such tensors.
    if any(module.children()) or type(module).__name__.startswith("Qwen3_5"):
        return False
    return any(tensor.dtype in (torch.float32, torch.float16) for tensor in module.parameters())
