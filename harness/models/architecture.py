"""What a checkpoint's config says: whether it can be trained, and where its text model lies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.identity.base import named_code, read_config
from harness.models.families import family_of

_LIMITS = ("max_position_embeddings", "sliding_window", "attention_chunk_size")


def load_config(folder: Path, *, remote_code: bool) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
    except Exception as error:  # its validators raise types of their own
        cause = " ".join(str(error).split())[:200]
        raise UsageError(f"transformers cannot read the base's config.json: {cause}") from error


def read_text_config(folder: Path, *, remote_code: bool) -> Any:
    """transformers' config of the text model, if the pipeline can gate and train that."""
    from transformers import CONFIG_MAPPING

    stored: Mapping[str, Any] = read_config(folder)
    kind, own_code = stored.get("model_type"), stored.get("auto_map") or {}
    if own_code and not remote_code and kind not in CONFIG_MAPPING:
        raise UsageError(
            f"the base is a {kind}, which needs the Python code that comes with it: "
            "read that code, then set model.remote_code: true"
        )
    if remote_code and "--" in str(named_code(folder)):
        raise UsageError("the base takes its code from another repository, so no digest covers it")
    if stored.get("quantization_config"):
        raise UsageError("the base is quantized: give its BF16 checkpoint")
    config = load_config(folder, remote_code=remote_code)
    family_of(folder).require_trainable(config)
    text = config.get_text_config()
    # A wrapper ties by its own setting, whatever its text config has.
    text.tie_word_embeddings = stored.get(
        "tie_word_embeddings", getattr(text, "tie_word_embeddings", False)
    )
    return text


def declared_root(folder: Path, prefix: str) -> str:
    """The text model's path in the class that the checkpoint declares. `prefix` is a head's."""
    config: Mapping[str, Any] = read_config(folder)
    declared = str(next(iter(config.get("architectures") or ()), ""))
    has_head = not declared.endswith("Model") or declared.endswith("HeadModel")
    return f"{prefix}." * has_head + "language_model." * ("text_config" in config)


def longest_row(config: Any) -> int:
    """The bound attention has no window, so a row must fit inside the base's."""
    limits = [getattr(config, name, None) for name in _LIMITS]
    return min((limit for limit in limits if limit), default=1 << 30)
