"""All the digests that a file or a folder has."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.identity import adapter
from harness.identity.base import TOKENIZER_FILES, digest_tokenizer
from harness.identity.cache import remembered
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file, list_files, on_all_cores
from harness.identity.shards import is_glob, list_input, list_shards
from harness.identity.weights import digest_weights, safetensors_in, weight_files

Digests = dict[str, str]
"""`sha256`, with `weights` for safetensors; for an adapter, `adapter`, `note` and `tokenizer`."""
_BESIDE_AN_ADAPTER = (adapter.ADAPTER_CONFIG, adapter.ADAPTER_NOTE, *TOKENIZER_FILES)


def identify(path: Path) -> Digests:
    """Read the bytes. A folder's `sha256` is the digest of `{relative path: sha256}`."""
    if not has_weights(path):
        return {"sha256": digest_bytes(path)}
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(digest_bytes, path)
        digests = identify_tensors(path)
        return {"sha256": whole.result()} | digests


def identify_tensors(path: Path) -> Digests:
    digests = {"weights": digest_weights(path)}
    if folder := adapter_folder(path):
        digests |= {"adapter": adapter.digest_adapter(folder), **identify_meaning(folder)}
    return digests


def identify_meaning(folder: Path) -> Digests:
    """Those of an adapter's files that say what its inputs and its logits stand for."""
    digests = {}
    if (note := adapter.read_adapter_note(folder)) is not None:
        digests["note"] = digest_value(note)
    if any((folder / name).is_file() for name in TOKENIZER_FILES):
        digests["tokenizer"] = digest_tokenizer(folder)
    return digests


def identify_cached(path: Path) -> Digests:
    """As `identify`, without reading again what has not been written since."""
    files = list_input(path)
    if has_weights(path) and (folder := adapter_folder(path)):
        beside = (folder / name for name in _BESIDE_AN_ADAPTER)
        files += [*filter(Path.is_file, beside), *weight_files(folder)]
    return remembered(f"digests {path.absolute()}", files, lambda: identify(path))


def digest_bytes(path: Path) -> str:
    if is_glob(path):
        return digest_value(on_all_cores(digest_file, list_shards(path)))
    if not path.is_dir():
        return digest_file(path)
    files = {file.relative_to(path).as_posix(): file for file in list_files(path)}
    return digest_value(on_all_cores(digest_file, files))


def has_weights(path: Path) -> bool:
    if path.is_dir():
        return bool(safetensors_in(path))
    return path.suffix == ".safetensors" and not path.name.startswith("._")


def adapter_folder(path: Path) -> Path | None:
    folder = path.parent if path.name == adapter.ADAPTER_WEIGHTS else path
    return folder if adapter.is_adapter(folder) else None
