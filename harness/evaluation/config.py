"""The `evaluate` section of params.yaml."""

import re
from typing import Literal

from attrs import field, frozen

from harness.config import Arithmetic, BaseFormat, Data, Model, Runtime
from harness.config.structuring import NAMES, POSITIVE, Invalid, must

METRICS = ("exact_match", "token_f1", "rouge_l", "valid_json")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")


@frozen
class Evaluate:
    batch: int = field(default=64, validator=POSITIVE)
    arithmetic: Arithmetic = "native"
    base_format: BaseFormat | None = None
    """With None, the one that the adapter was trained on."""
    delta: Literal["torch", "fused"] = "torch"
    graphs: bool = False
    metrics: tuple[str, ...] = field(default=(), validator=NAMES)
    """Exact match is scored whether or not it is listed."""
    max_new_tokens: int | None = field(
        default=None, validator=must(lambda value: value is None or value > 0, "above 0")
    )
    """With None, as many as `data.max_tokens`."""
    extra_tokens: int | None = field(
        default=None, validator=must(lambda value: value is None or value >= 0, "0 or more")
    )
    """How far decoding goes on after it has left the completion. With None, to the end."""

    @property
    def needs_whole_texts(self) -> bool:
        return any(name != "exact_match" for name in self.metrics)

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.arithmetic != "native":
            raise Invalid("delta", "the fused kernel computes the native arithmetic only")
        for name in self.metrics:
            if name not in METRICS and not _FUNCTION.fullmatch(name):
                known = f"{', '.join(METRICS)}, or your own as module:function"
                raise Invalid("metrics", f"{name!r} is no metric: give {known}")
        if self.extra_tokens is not None and self.needs_whole_texts:
            raise Invalid("extra_tokens", "it cuts off texts that the metrics need whole: set null")

    def is_quantized(self, model: Model) -> bool:
        return bool(model.quantize) and self.base_format != "bf16"

    def require_possible_on(self, model: Model, *, sharded: bool) -> None:
        if self.base_format == "nf4" and not model.quantize:
            raise Invalid("evaluate.base_format", "nf4 needs model.quantize: nf4")
        if self.arithmetic != "native" and self.is_quantized(model):
            raise Invalid("evaluate.arithmetic", "a base in NF4 has only the native arithmetic")
        if sharded and (self.graphs or self.arithmetic == "merged"):
            key = "evaluate.graphs" if self.graphs else "evaluate.arithmetic"
            raise Invalid(key, "this setting cannot go with train.shard_base")

    def require_possible(self, runtime: Runtime, data: Data) -> None:
        if self.metrics and data.shape == "text":
            raise Invalid("evaluate.metrics", "plain text has a perplexity alone, and no answers")
        if not data.has_completions and (self.metrics or self.max_new_tokens):
            key = "evaluate.metrics" if self.metrics else "evaluate.max_new_tokens"
            raise Invalid(key, "it is for data.task: generate")
        if (runtime.device == "cpu" or runtime.portable) and (self.graphs or self.delta == "fused"):
            key = "evaluate.graphs" if self.graphs else "evaluate.delta"
            if runtime.portable:
                raise Invalid(key, "this setting cannot go with runtime.portable")
            raise Invalid(key, "this setting needs runtime.device: cuda")
