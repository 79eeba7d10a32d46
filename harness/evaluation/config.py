"""The `evaluate` section of params.yaml."""

import re
from typing import Literal

from attrs import field, frozen

from harness.config import Arithmetic, Data, Runtime
from harness.config.structuring import NAMES, POSITIVE, Invalid, must

METRICS = ("exact_match", "token_f1", "rouge_l", "valid_json")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")


@frozen
class Evaluate:
    batch: int = field(default=64, validator=POSITIVE)
    arithmetic: Arithmetic = "native"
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
