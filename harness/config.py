"""params.yaml as frozen, typed values."""

import math
from collections.abc import Callable
from typing import Any, Literal

from attrs import field, frozen
from attrs.validators import optional

from harness.structuring import Invalid

TINY, TINY_VOCABULARY = "tiny", 2048
BUILT_IN_DATA = "unicode"
_BUILT_IN_LABELS = ("category", "bidirectional", "decomposition")

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]
Backend = Literal["torch", "fla"]
Kernel = Literal["gdn", "conv", "attention", "kda", "mamba3", "delta", "norm", "glu", "lora"]
Arithmetic = Literal["native", "peft", "merged"]
Task = Literal["classify", "generate"]
Preset = Literal["qwen3.5-9b", "qwen3.5-0.8b"]


def _must(holds: Callable[[Any], bool], rule: str) -> Callable[[Any, Any, Any], None]:
    def validate(_: Any, attribute: Any, value: Any) -> None:
        if not holds(value):
            shown = list(value) if isinstance(value, tuple) else value
            raise Invalid(attribute.name, f"must be {rule}, found {shown!r}")

    return validate


_POSITIVE = _must(lambda value: 0 < value < math.inf, "above 0")
_SEED = _must(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")
_FRACTION = _must(lambda value: 0 <= value < 1, "at least 0 and under 1")
_DISTINCT = _must(lambda value: 0 < len(value) == len(set(value)), "one or more distinct names")
_NAMES = _must(lambda value: len(value) == len(set(value)), "distinct names")
_NOT_EMPTY = _must(lambda value: value != "", "some text")
_SPLIT = _must(
    lambda value: value != "" and (not isinstance(value, float) or 0 < value < 1),
    "a file, or a share of the train file between 0 and 1",
)


@frozen
class Runtime:
    device: Device = "cpu"
    threads: int = field(default=2, validator=_POSITIVE)


@frozen
class Kernels:
    check: tuple[Kernel, ...] = field(default=(), validator=_NAMES)
    """Gated as well as those that the base uses."""
    backends: tuple[Backend, ...] = field(default=("torch", "fla"), validator=_DISTINCT)
    use: Backend = "torch"
    plan: str | None = field(default=None, validator=_NOT_EMPTY)

    def __attrs_post_init__(self) -> None:
        if self.use not in self.backends:
            raise Invalid("use", f"{self.use!r} is not gated: add it to kernels.backends")


@frozen
class Data:
    task: Task = "classify"
    train: str = field(default=BUILT_IN_DATA, validator=_NOT_EMPTY)
    validation: str | float | None = field(default=None, validator=_SPLIT)
    test: str | float = field(default=BUILT_IN_DATA, validator=_SPLIT)
    encoding: str | None = None
    """Of a text file that is neither UTF-8 nor marked."""
    text: str = field(default="name", validator=_NOT_EMPTY)
    labels: tuple[str, ...] = field(default=_BUILT_IN_LABELS, validator=_DISTINCT)
    suffix: str = ""
    prompt: str = field(default="prompt", validator=_NOT_EMPTY)
    completion: str = field(default="completion", validator=_NOT_EMPTY)
    messages: str | None = field(default=None, validator=_NOT_EMPTY)
    chat: bool = False
    """Whether a prompt and its completion become a user's and an assistant's message."""
    chat_template: str | None = field(default=None, validator=_NOT_EMPTY)
    max_tokens: int = field(default=512, validator=_must(lambda value: value >= 4, "4 or more"))

    @property
    def is_chat(self) -> bool:
        return self.chat or self.messages is not None

    def __attrs_post_init__(self) -> None:
        if self.task == "classify" and self.is_chat:
            raise Invalid("chat" if self.chat else "messages", "it is for data.task: generate")
        if self.task == "generate" and self.suffix:
            raise Invalid("suffix", "it is for data.task: classify")
        if self.chat_template and not self.is_chat:
            raise Invalid("chat_template", "it has no use without data.messages or data.chat")
        if self.train == BUILT_IN_DATA:
            self._require_built_in_settings()
        elif self.test == BUILT_IN_DATA:
            raise Invalid("test", "name your test file, or a share of data.train such as 0.1")

    def _require_built_in_settings(self) -> None:
        if self.test != BUILT_IN_DATA:
            raise Invalid("test", f"the built-in data has its own test split: set {BUILT_IN_DATA}")
        if self.task != "classify":
            raise Invalid("task", "the built-in data is for classify: name a file in data.train")
        if self.text != "name":
            raise Invalid("text", "the built-in data has its text in name")
        if not set(self.labels) <= set(_BUILT_IN_LABELS):
            raise Invalid("labels", f"the built-in data has {', '.join(_BUILT_IN_LABELS)}")


@frozen
class TaskAlone:
    """What the gates read of `data`, so that other rows do not rerun them."""

    task: Task


@frozen
class Model:
    base: str = field(default=TINY, validator=_NOT_EMPTY)
    revision: str | None = field(default=None, validator=_NOT_EMPTY)
    """With one, `base` is a name on the hub."""
    remote_code: bool = False
    round_to_bf16: bool = False
    preset: Preset = "qwen3.5-9b"
    seed: int = field(default=0, validator=_SEED)

    def __attrs_post_init__(self) -> None:
        if self.base == TINY and self.revision:
            raise Invalid("revision", "the tiny base has none: name a hub model in model.base")


@frozen
class Gate:
    seed: int = field(default=0, validator=_SEED)


@frozen
class Train:
    steps: int = field(default=150, validator=_POSITIVE)
    batch: int = field(default=32, validator=_POSITIVE)
    micro_batch: int = field(default=16, validator=_POSITIVE)
    lr: float = field(default=3e-3, validator=_must(lambda lr: 0 < lr <= 10, "above 0, up to 10"))
    warmup: float = field(default=0.1, validator=_FRACTION)
    rank: int = field(default=8, validator=_POSITIVE)
    alpha: int = field(default=16, validator=_POSITIVE)
    dropout: float = field(default=0.0, validator=_FRACTION)
    precision: Precision = "fp32"
    seed: int = field(default=0, validator=_SEED)
    ranks: int = field(default=1, validator=_POSITIVE)
    delta: Literal["peft", "fused"] = "peft"
    packing: bool = True
    gradient_checkpointing: bool = False
    memory_gib: float | None = field(default=None, validator=optional(_POSITIVE))
    checkpoint_every: int = field(default=50, validator=_POSITIVE)

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.precision != "bf16":
            raise Invalid("delta", "the fused layer needs train.precision: bf16")
        if self.memory_gib and self.gradient_checkpointing:
            raise Invalid(
                "memory_gib",
                "it chooses what to recompute: set train.gradient_checkpointing: false",
            )
        if self.ranks > (parts := math.ceil(self.batch / self.micro_batch)):
            raise Invalid("ranks", f"a step has only {parts} micro-batches to share out")

    def require_possible(self, runtime: Runtime) -> None:
        """Only the stage asks, for a frozen one keeps the settings of the GPU that it ran on."""
        if self.delta == "fused" and runtime.device == "cpu":
            raise Invalid("train.delta", "this setting needs runtime.device: cuda")


@frozen
class Evaluate:
    batch: int = field(default=64, validator=_POSITIVE)
    arithmetic: Arithmetic = "native"
    delta: Literal["torch", "fused"] = "torch"
    graphs: bool = False
    extra_tokens: int = field(default=8, validator=_must(lambda value: value >= 0, "0 or more"))
    """How far greedy decoding goes on after it has left the completion."""

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.arithmetic != "native":
            raise Invalid("delta", "the fused kernel computes the native arithmetic only")

    def require_possible(self, runtime: Runtime, data: Data) -> None:
        if self.graphs and data.task == "generate":
            raise Invalid("evaluate.graphs", "it is for data.task: classify")
        if runtime.device == "cpu" and (self.graphs or self.delta == "fused"):
            key = "evaluate.graphs" if self.graphs else "evaluate.delta"
            raise Invalid(key, "this setting needs runtime.device: cuda")


@frozen
class Params:
    """The whole file. A stage's own config holds only the sections that it reads."""

    runtime: Runtime = Runtime()
    kernels: Kernels = Kernels()
    data: Data = Data()
    model: Model = Model()
    parity: Gate = Gate()
    repeat: Gate = Gate()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()

    def __attrs_post_init__(self) -> None:
        if self.kernels.use == "fla" and self.runtime.device == "cpu":
            raise Invalid("kernels.use", "on a CPU, fla is only interpreted: train with 'torch'")
        self.evaluate.require_possible(self.runtime, self.data)
