"""A pretrained base is its weights, its config and its tokenizer: not the rest of its folder."""

from collections.abc import Iterable
from pathlib import Path

from harness.errors import UsageError
from harness.identity.adapter import ADAPTER_CONFIG
from harness.identity.cache import remembered
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file, read_limited
from harness.identity.strict_json import load_object
from harness.identity.weights import safetensors_in, stored_tensors, weight_files

CONFIG = "config.json"
SHARD_INDEX = "model.safetensors.index.json"
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
DOWNLOADED = (CONFIG, SHARD_INDEX, "model*.safetensors", *TOKENIZER_FILES)
_UNSHARDED = "model.safetensors"
_MAX_JSON_BYTES = 16 << 20


def identify_base(folder: Path) -> dict[str, str]:
    """Read the bytes: `weights`, `config`, `tokenizer`, and `code` if its config names any."""
    require_base_files(folder)
    identity = {
        "weights": digest_value(stored_tensors(base_weight_files(folder))),
        "config": digest_file(folder / CONFIG),
        "tokenizer": digest_tokenizer(folder),
    }
    return identity | ({"code": _digest_named(code)} if (code := code_files(folder)) else {})


def identify_base_cached(folder: Path) -> dict[str, str]:
    files = map(str, base_files(folder))
    return remembered(f"base {folder.absolute()}", files, lambda: identify_base(folder))


def digest_tokenizer(folder: Path) -> str:
    return _digest_named(_present(folder, TOKENIZER_FILES))


def base_files(folder: Path) -> list[Path]:
    require_base_files(folder)
    small = _present(folder, (CONFIG, SHARD_INDEX, *TOKENIZER_FILES))
    return [*small, *code_files(folder), *base_weight_files(folder)]


def code_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.py")) if named_code(folder) else []


def named_code(folder: Path) -> list[object]:
    """Where the model's config, and the tokenizer's, say that their classes are."""
    files = _present(folder, (CONFIG, "tokenizer_config.json"))
    return list(filter(None, (_read_object(file).get("auto_map") for file in files)))


def base_weight_files(folder: Path) -> list[Path]:
    """Those that transformers loads. Some models come with a second copy in another layout."""
    index = folder / SHARD_INDEX
    if (folder / _UNSHARDED).exists() or not index.exists():
        return _present(folder, [_UNSHARDED]) or weight_files(folder)
    shards = _read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise UsageError(f"{index} has no weight_map")
    listed = set(map(str, shards.values()))
    if absent := sorted(listed - {path.name for path in weight_files(folder)}):
        raise UsageError(f"{folder} lacks {absent[0]}, which {SHARD_INDEX} lists")
    return [folder / name for name in sorted(listed)]


def read_config(folder: Path) -> dict[str, object]:
    return _read_object(folder / CONFIG)


def require_base_files(folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder} is not a model's folder: it has no {CONFIG}")
    if not safetensors_in(folder):
        raise UsageError(
            f"{folder} has no .safetensors file, and no pickle is read: load the model yourself, "
            "and save it with save_pretrained"
        )
    if (folder / ADAPTER_CONFIG).exists():
        raise UsageError(
            f"{folder} has an {ADAPTER_CONFIG}, and transformers would load that adapter into "
            "the base: move the adapter to a folder of its own"
        )
    base_weight_files(folder)


def _read_object(path: Path) -> dict[str, object]:
    return load_object(read_limited(path, _MAX_JSON_BYTES), path)


def _present(folder: Path, names: Iterable[str]) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def _digest_named(files: Iterable[Path]) -> str:
    return digest_value({file.name: digest_file(file) for file in files})
