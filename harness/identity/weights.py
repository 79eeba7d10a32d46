"""The weights digest: the same for any sharding, header order or metadata, and from memory."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from safetensors import SafetensorError, safe_open

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import unreadable

_BLOCK = 1 << 20
_TORCH_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}


class TensorEntry(TypedDict):
    dtype: str
    shape: list[int]
    sha256: str


def digest_weights(path: Path) -> str:
    """The weights digest of a safetensors file, or of all those in a folder."""
    return digest_value(stored_tensors(weight_files(path)))


def digest_tensors(tensors: Mapping[str, Any]) -> str:
    """The weights digest of torch tensors, as they are in memory."""
    return digest_value({name: describe_tensor(tensor) for name, tensor in tensors.items()})


def describe_tensor(tensor: Any) -> TensorEntry:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _TORCH_DTYPES:
        raise UsageError(f"a tensor of type {dtype} has no weights digest")
    sha256 = hashlib.sha256(tensor_bytes(tensor)).hexdigest()
    return {"dtype": _TORCH_DTYPES[dtype], "shape": list(tensor.shape), "sha256": sha256}


def tensor_bytes(tensor: Any) -> memoryview:
    """A torch tensor's elements in row-major order, as safetensors stores them."""
    flat = tensor.detach().cpu().reshape(-1).contiguous()
    if flat.numel() == 0:
        return memoryview(b"")
    # A lone element counts as contiguous whatever its stride, which `view` refuses.
    flat = flat.as_strided(flat.shape, (1,))
    return memoryview(flat.view(flat.new_empty(0).byte().dtype).numpy())


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.safetensors"))
    if not files:
        raise UsageError(f"{path} holds no .safetensors file")
    return files


def stored_tensors(files: Iterable[Path]) -> dict[str, TensorEntry]:
    tensors: dict[str, TensorEntry] = {}
    for path in files:
        entries = _digest_each_tensor(path)
        if repeated := sorted(entries.keys() & tensors.keys()):
            raise UsageError(f"the tensor {repeated[0]} is in {path.name} and in another file")
        tensors |= entries
    return tensors


def _digest_each_tensor(path: Path) -> dict[str, TensorEntry]:
    entries: dict[str, TensorEntry] = {}
    try:
        with path.open("rb") as stream, safe_open(path, "numpy"):  # safe_open checks the layout
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                start, end = entry["data_offsets"]
                sha256 = hashlib.sha256()
                for offset in range(start, end, _BLOCK):
                    sha256.update(stream.read(min(_BLOCK, end - offset)))
                entries[name] = {
                    "dtype": entry["dtype"],
                    "shape": entry["shape"],
                    "sha256": sha256.hexdigest(),
                }
    except OSError as error:
        raise unreadable(path, error) from error
    except SafetensorError as error:
        raise UsageError(f"{path} is not a whole safetensors file: {error}") from error
    return entries
