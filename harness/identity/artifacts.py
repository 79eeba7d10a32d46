"""All the digests that a file or a folder has."""

from pathlib import Path

from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, digest_adapter, is_adapter
from harness.identity.cache import remembered
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file, list_files
from harness.identity.weights import digest_weights, weight_files

Digests = dict[str, str]
"""`sha256`, with `weights` for safetensors and `adapter` for a PEFT adapter."""


def identify(path: Path) -> Digests:
    """Read the bytes. A folder's `sha256` is the digest of `{relative path: sha256}`."""
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): digest_file(file) for file in list_files(path)}
        digests = {"sha256": digest_value(files)}
    else:
        digests = {"sha256": digest_file(path)}
    if path.suffix == ".safetensors" or any(path.glob("*.safetensors")):
        digests["weights"] = digest_weights(path)
    if folder := _adapter_folder(path):
        digests["adapter"] = digest_adapter(folder)
    return digests


def identify_cached(path: Path) -> Digests:
    """As `identify`, without reading again what has not been written since."""
    files = list_files(path)
    if folder := _adapter_folder(path):
        files += [folder / ADAPTER_CONFIG, *weight_files(folder)]
    return remembered(f"identify {path.absolute()}", map(str, files), lambda: identify(path))


def _adapter_folder(path: Path) -> Path | None:
    folder = path.parent if path.name == ADAPTER_WEIGHTS else path
    return folder if is_adapter(folder) else None
