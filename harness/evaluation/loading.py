"""Load a base for an adapter that was trained elsewhere, with the class that its task needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.adapters.selection import HEAD_NAMES
from harness.errors import AdapterRefused, UsageError
from harness.identity.base import base_weight_files
from harness.identity.weights import locate_tensors
from harness.models.architecture import load_config
from harness.models.loading import load_with
from harness.models.precision import restore_stored_types, widen_where_needed


def require_bf16(folder: Path) -> None:
    kinds = {tensor.dtype for tensor in locate_tensors(base_weight_files(folder)).values()}
    if "BF16" not in kinds:
        raise AdapterRefused(
            f"adapter refused: the base's matrices are stored as {', '.join(sorted(kinds))}, "
            "not BF16.\n"
            "  To score the base rounded to BF16, and have the receipt say so, pass --round-base."
        )


def load_for_scoring(folder: Path, auto_class: str, *, round_base: bool, **changes: Any) -> Any:
    """On the CPU, with any tensor that is stored wider kept so. `changes` are to its config."""
    if not round_base:
        require_bf16(folder)
    options = {"config": _changed_config(folder, changes)} if changes else {}
    model, unloaded, _ = load_with(auto_class, folder, **options)
    if lacking := sorted(name for name in unloaded if _is_in_backbone(model, name)):
        raise UsageError(f"{folder} lacks {len(lacking)} of the base's tensors, as {lacking[0]}")
    if not round_base:
        restore_stored_types(model, locate_tensors(base_weight_files(folder)))
        widen_where_needed(model, keep=HEAD_NAMES)
    return model


def _changed_config(folder: Path, changes: Mapping[str, Any]) -> Any:
    """A wrapper's head may read either its own config or its text model's."""
    config = load_config(folder, remote_code=False)
    for part in (config, config.get_text_config()):
        for name, value in changes.items():
            setattr(part, name, value)
    return config


def _is_in_backbone(model: Any, name: str) -> bool:
    """A head may come from the adapter, and `install_adapter` checks that it does."""
    if model.base_model is model:
        return True
    prefix = f"{model.base_model_prefix}."
    return name.startswith(prefix) and not name.startswith(f"{prefix}pooler.")
