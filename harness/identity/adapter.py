"""An adapter's files: the digest of its weights and the config fields that matter, and its note."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import asdict, field, frozen

from harness.errors import UsageError
from harness.identity.canonical import digest_value, same_value
from harness.identity.strict_json import read_object
from harness.identity.weights import digest_weights

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_NOTE = "harness.json"
"""Beside an adapter: its base, the format of its rows, and each head's classes."""

# Any other field counts once it is set, so one that a later PEFT adds cannot go unseen.
_NO_BEARING = frozenset(
    {
        "auto_mapping",
        "base_model_name_or_path",
        "eva_config",
        "inference_mode",
        "lora_dropout",
        "megatron_core",
        "peft_version",
        "qalora_group_size",
        "revision",
        "runtime_config",
        "task_type",
    }
)
_UNSET: tuple[Any, ...] = (None, False, [], {})
_INITS_THAT_LEAVE_THE_BASE = (True, "gaussian", "eva", "orthogonal")
_UNORDERED = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "modules_to_save",
    "layers_to_transform",
)
_FIRST_MATCH_WINS = ("rank_pattern", "alpha_pattern")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def digest_adapter(folder: Path) -> str:
    return adapter_digest(digest_weights(folder), read_adapter_config(folder))


def adapter_digest(weights: str, config: Mapping[str, Any]) -> str:
    return digest_value({"weights": weights, "config": fields_that_matter(config)})


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return read_object(folder / ADAPTER_CONFIG)


def read_adapter_note(folder: Path) -> dict[str, Any] | None:
    path = folder / ADAPTER_NOTE
    return read_object(path) if path.exists() else None


def fields_that_matter(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in config.items() if _matters(name, value)}
    if fields.get("use_qalora"):
        fields["qalora_group_size"] = config.get("qalora_group_size")
    for name in _UNORDERED:
        if isinstance(fields.get(name), list):
            fields[name] = sorted(fields[name], key=str)
    for name in _FIRST_MATCH_WINS:
        if isinstance(fields.get(name), Mapping):
            fields[name] = list(fields[name].items())
    return fields


def _matters(name: str, value: Any) -> bool:
    # `layers_to_transform: 0` is set, though Python takes it for false.
    if name in _NO_BEARING or any(same_value(value, unset) for unset in _UNSET):
        return False
    if name == "init_lora_weights":
        return value not in _INITS_THAT_LEAVE_THE_BASE
    return (name, value) != ("bias", "none")


@frozen
class Note:
    """harness.json, which training writes beside an adapter."""

    format: dict[str, Any] = field(factory=dict)
    """How text became tokens, and which of them the loss covered."""
    labels: dict[str, list[str]] = field(factory=dict)
    majority: dict[str, str] = field(factory=dict)
    base: dict[str, str] = field(factory=dict)
    root: str | None = None
    """The prefix of the text model's names in the adapter's keys."""
    thinking: str | None = None
    """Whether its chats were rendered with thinking `on`, `off` or `mixed`, if that is recorded."""
    data: dict[str, Any] = field(factory=dict)
    """The params that gave the shape and the columns of its files, if they are recorded."""
    family: str | None = None
    """`generic`, if the user chose that."""
    skip_modules: list[str] | None = None
    """Of a base in NF4: the endings of the names of the linear layers that were left as stored."""

    @property
    def base_format(self) -> str | None:
        """None if the note does not say what the adapter was trained on."""
        return "nf4" if "nf4" in self.base else "bf16" if self.base else None

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, {})}


def read_note(folder: Path) -> Note:
    path, values = folder / ADAPTER_NOTE, read_adapter_note(folder)
    if values is None:
        return Note()
    try:
        base, labels, majority, form, data = (
            dict(values.get(name, {})) for name in ("base", "labels", "majority", "format", "data")
        )
        root, thinking = values.get("root"), values.get("thinking")
        root = None if root is None else str(root)
        family, skipped = values.get("family"), values.get("skip_modules")
        note = Note(form, labels, majority, base, root, thinking, data, family, skipped)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a note of an adapter's base and labels: {error}") from None
    if thinking not in (None, "on", "off", "mixed"):
        raise UsageError(f"{path}: thinking must be on, off or mixed")
    if note.family not in (None, "generic"):
        raise UsageError(f"{path}: family must be generic, or left out")
    lists: dict[str, Any] = {f"the labels of {head}": own for head, own in note.labels.items()}
    lists["skip_modules"] = [] if skipped is None else skipped
    for what, names in lists.items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"{path}: {what} must be a list of text")
    return note
