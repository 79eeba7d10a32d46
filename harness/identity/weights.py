"""The weights digest: the same for any sharding, header order or metadata, and from memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from safetensors import SafetensorError, safe_open

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import on_all_cores, open_regular, require_size
from harness.identity.strict_json import load_object

MAX_HEADER_BYTES = 32 << 20
_BLOCK = 1 << 20
_TORCH_DTYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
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


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    offset: int
    size: int

    def blocks(self, block: int = _BLOCK) -> Iterator[memoryview]:
        """Its bytes, through one buffer: a block is valid until the next is asked for."""
        buffer = memoryview(bytearray(min(block, self.size)))
        with open_regular(self.path) as stream:
            stream.seek(self.offset)
            for done in range(0, self.size, block):
                part = buffer[: self.size - done]
                if stream.readinto(part) != len(part):
                    raise UsageError(f"{self.path} was cut short while it was read")
                yield part


def digest_weights(path: Path) -> str:
    """The weights digest of a safetensors file, or of all those in a folder."""
    return digest_value(stored_tensors(weight_files(path)))


def digest_tensors(tensors: Mapping[str, Any]) -> str:
    """The weights digest of torch tensors, as they are in memory."""
    return digest_value(describe_tensors(tensors))


def describe_tensors(tensors: Mapping[str, Any]) -> dict[str, TensorEntry]:
    return on_all_cores(describe_tensor, tensors)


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


def safetensors_in(folder: Path) -> list[Path]:
    """Without the AppleDouble file, `._NAME`, that a Mac leaves beside each file that it copies."""
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("._"))


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = safetensors_in(path)
    if not files:
        raise UsageError(f"{path} holds no .safetensors file")
    return files


def stored_tensors(files: Iterable[Path]) -> dict[str, TensorEntry]:
    # The largest go first, so that no core is left alone with one at the end.
    tensors = sorted(locate_tensors(files).items(), key=lambda item: -item[1].size)
    return on_all_cores(_describe_stored, dict(tensors))


def locate_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        entries = _read_header(path)
        if repeated := sorted(entries.keys() & tensors.keys()):
            other = tensors[repeated[0]].path.name
            raise UsageError(f"the tensor {repeated[0]} is in both {other} and {path.name}")
        tensors |= entries
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with open_regular(path) as stream:
        length = int.from_bytes(stream.read(8), "little")
        if 8 + length > path.stat().st_size:
            raise UsageError(f"{path} is not a whole safetensors file: it has no whole header")
        require_size(f"the header of {path}", length, MAX_HEADER_BYTES)
        header = load_object(stream.read(length), f"the header of {path}")
        try:
            with safe_open(path, "numpy"):  # checks types, shapes and that the offsets tile it
                header.pop("__metadata__", None)
        except SafetensorError as error:
            raise UsageError(f"{path} is not a whole safetensors file: {error}") from error
    tensors = {}
    for name, entry in header.items():
        if not isinstance(entry, dict):
            raise UsageError(f"the header of {path} does not describe {name} with an object")
        start, end = entry["data_offsets"]
        offset = 8 + length + start
        tensors[name] = StoredTensor(path, entry["dtype"], entry["shape"], offset, end - start)
    return tensors


def _describe_stored(tensor: StoredTensor) -> TensorEntry:
    sha256 = hashlib.sha256()
    for block in tensor.blocks():
        sha256.update(block)
    return {"dtype": tensor.dtype, "shape": tensor.shape, "sha256": sha256.hexdigest()}
