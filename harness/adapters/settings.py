"""An adapter's config: every field is honoured, known to have no bearing, or refused by name."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from attrs import field, fields_dict, frozen
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

from harness.adapters.refusal import Reasons
from harness.identity.adapter import fields_that_matter

_NO_PLAIN_DELTA = {
    "use_dora": "DoRA rescales every row of the base weight",
    "alora_invocation_tokens": "aLoRA applies its delta to some tokens only",
    "use_qalora": "QA-LoRA pools the input of a quantised base",
    "use_bdlora": "BD-LoRA has block-diagonal factors",
    "kasa_config": "KaSA truncates the base weight and adds singular values",
    "arrow_config": "Arrow routes between several adapters",
    "layer_replication": "it builds a deeper model than the base",
    "trainable_token_indices": "it replaces single rows of an embedding",
    "megatron_config": "its layers are Megatron's",
    "enable_lora": "an old PEFT's MergedLinear adapts parts of a fused layer",
    "loftq_config": "LoftQ replaces the base weights with quantised ones",
}
# `merge_weights` only told an old PEFT to merge on `eval()`.
_HARMLESS = ("merge_weights", "peft_type")
# These choose the first factors, and PEFT leaves the base and the forward pass alone.
_PLAIN_INITS = ("mica", "nora")
_REWRITES_THE_BASE = re.compile(r"pissa.*|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)
_HEADS_OF_TASK = {
    "SEQ_CLS": ("classifier", "score", "pre_classifier"),
    "TOKEN_CLS": ("classifier", "score", "pre_classifier"),
    "QUESTION_ANS": ("qa_outputs",),
}


@frozen
class Settings:
    """Named, and defaulted, as in PEFT's LoraConfig, whose matching functions read this."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = field(factory=dict)
    alpha_pattern: dict[str, float] = field(factory=dict)
    target_modules: str | list[str] | None = None
    target_parameters: list[str] = field(factory=list)
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] = field(factory=list)
    bias: str = "none"
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None

    @property
    def task_heads(self) -> tuple[str, ...]:
        """PEFT trains and saves these for the task, whether or not the config lists them."""
        return _HEADS_OF_TASK.get(self.task_type or "", ())

    def targets(self, module: str) -> bool:
        return bool(check_target_module_exists(self, module))

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(get_pattern_key(self.rank_pattern, module), self.r)

    def scale(self, module: str) -> float:
        alpha = self.alpha_pattern.get(get_pattern_key(self.alpha_pattern, module), self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_settings(config: Mapping[str, Any], reasons: Reasons) -> Settings:
    """Raises at once only if the config cannot be read as LoRA's, when nothing else can be said."""
    if (kind := config.get("peft_type")) != "LORA":
        reasons.add(f"peft_type is {kind}, and only LORA is a plain low-rank delta")
        reasons.raise_if_any()
    known = fields_dict(Settings)
    for name, value in fields_that_matter(config).items():
        if name not in known and name not in _HARMLESS:
            _refuse_field(name, value, reasons)
    given = {name: config[name] for name in known if config.get(name) is not None}
    invalid = [name for name, value in given.items() if not _VALID[name](value)]
    # A guessed alpha would scale every delta, and no shape would show it.
    invalid += [name for name in ("r", "lora_alpha") if name not in given]
    if invalid:
        for name in invalid:
            reasons.add("the config has values that make no sense", f"{name}: {given.get(name)!r}")
        reasons.raise_if_any()
    return Settings(**given)


def _refuse_field(name: str, value: Any, reasons: Reasons) -> None:
    if name == "init_lora_weights" and value in _PLAIN_INITS:
        return
    if name == "init_lora_weights" and _REWRITES_THE_BASE.fullmatch(str(value)):
        reasons.add(
            f"init_lora_weights is {value!r}, which rewrote the base weights before training",
            cause="Save it as a plain LoRA: see path_initial_model_for_weight_conversion in PEFT.",
        )
    elif name in _NO_PLAIN_DELTA:
        reasons.add(f"{name} is set, and that is no plain delta: {_NO_PLAIN_DELTA[name]}")
    else:
        reasons.add(
            "the config sets fields that harness does not know",
            f"{name}: {value!r}",
            "They may change the maths. If you know that one does not, remove it.",
        )


def _is_pattern(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(re.compile(f"(?:{value})"))
    except re.error:
        return False


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is kind


def _one_or_many(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(valid, value)) if isinstance(value, list) else valid(value)


def _by_pattern(valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, dict) and all(_is_pattern(k) and valid(v) for k, v in value.items())
    )


_VALID: dict[str, Callable[[Any], bool]] = {
    "r": _is_rank,
    "lora_alpha": _is_alpha,
    "rank_pattern": _by_pattern(_is_rank),
    "alpha_pattern": _by_pattern(_is_alpha),
    "layers_to_transform": _one_or_many(_is(int)),
    "modules_to_save": lambda value: isinstance(value, list) and all(map(_is_pattern, value)),
    "target_parameters": lambda value: isinstance(value, list) and all(map(_is(str), value)),
    "bias": lambda value: value in ("none", "all", "lora_only"),
    **dict.fromkeys(
        ("target_modules", "exclude_modules", "layers_pattern"), _one_or_many(_is_pattern)
    ),
    **dict.fromkeys(
        ("use_rslora", "lora_bias", "fan_in_fan_out", "ensure_weight_tying"), _is(bool)
    ),
    **dict.fromkeys(("task_type", "base_model_name_or_path", "revision"), _is(str)),
}
