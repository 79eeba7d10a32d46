"""Read an adapter's folder, once. No pickle is ever opened."""

from pathlib import Path
from typing import Any

from attrs import frozen
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from harness.errors import AdapterRefused, UsageError
from harness.identity.adapter import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Note,
    adapter_digest,
    read_adapter_config,
    read_note,
)
from harness.identity.files import unreadable
from harness.identity.weights import digest_tensors, safetensors_in
from harness.models.heads import HEADS_FILE

_PICKLE = "adapter_model.bin"


@frozen
class AdapterFolder:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    heads: dict[str, Tensor]
    note: Note
    other_weight_files: list[str]

    @property
    def digest(self) -> str:
        """From the tensors that were read, whatever the files have come to hold since."""
        return adapter_digest(digest_tensors(self.tensors | self.heads), self.config)


def read_adapter(folder: Path) -> AdapterFolder:
    require_adapter_files(folder)
    names = {path.name for path in safetensors_in(folder)}
    return AdapterFolder(
        config=read_adapter_config(folder),
        tensors=_read_tensors(folder / ADAPTER_WEIGHTS),
        heads=_read_tensors(folder / HEADS_FILE) if HEADS_FILE in names else {},
        note=read_note(folder),
        other_weight_files=sorted(names - {ADAPTER_WEIGHTS, HEADS_FILE}),
    )


def require_adapter_files(folder: Path) -> None:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder: give the one that holds {ADAPTER_CONFIG}")
    if not (folder / ADAPTER_CONFIG).exists():
        below = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
        hint = f"; did you mean {below[-1]}?" if below else ""
        raise UsageError(f"{folder} has no {ADAPTER_CONFIG}{hint}")
    if (folder / ADAPTER_WEIGHTS).exists():
        return
    if (folder / _PICKLE).exists():
        raise AdapterRefused(
            f"adapter refused: {_PICKLE} is a pickle, which can run code as it is read.\n"
            "  If you trust it, convert it to safetensors, in its folder:\n"
            '    python -c "import torch, safetensors.torch as s; s.save_file({k: v.clone() for '
            f"k, v in torch.load('{_PICKLE}', 'cpu', weights_only=True).items()}}, "
            f"'{ADAPTER_WEIGHTS}')\""
        )
    raise UsageError(f"{folder} has no {ADAPTER_WEIGHTS}")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    # From bytes: a mapped file that is saved over would change under the model.
    try:
        return dict(sorted(load(path.read_bytes()).items()))
    except OSError as error:
        raise unreadable(path, error) from error
    except (SafetensorError, KeyError) as error:
        raise UsageError(
            f"{path} is not a whole safetensors file ({error}); "
            "it may be cut short, or be a Git LFS pointer"
        ) from error
