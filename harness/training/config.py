"""The `train` section of params.yaml."""

import math
from fractions import Fraction
from typing import Literal

from attrs import Factory, field, frozen
from attrs.validators import optional

from harness.config import Data, Precision, Runtime
from harness.config.structuring import FRACTION, POSITIVE, SEED, Invalid, must

ALL_LINEAR = "all-linear"
Schedule = Literal["linear", "cosine", "constant"]

_POSITIVE_OR_NULL = must(lambda value: value is None or 0 < value < math.inf, "above 0, or null")


@frozen
class GatedTraining:
    """What the gates read of `train`, so that another `lr`, `steps` or `seed` reruns none."""

    targets: tuple[str, ...] | None = None
    """Sorted. None stands for all that the model's family can adapt."""
    rslora: bool = False
    decays: bool = False
    clips: bool = True
    graphs: bool = False


@frozen(kw_only=True)
class Train:
    epochs: float | None = field(default=None, validator=optional(POSITIVE))
    steps: int | None = field(
        default=Factory(lambda self: 150 if self.epochs is None else None, takes_self=True),
        validator=optional(POSITIVE),
    )
    batch: int = field(default=32, validator=POSITIVE)
    micro_batch_tokens: int | None = field(default=None, validator=optional(POSITIVE))
    micro_batch: int | None = field(
        default=Factory(lambda self: None if self.micro_batch_tokens else 16, takes_self=True),
        validator=optional(POSITIVE),
    )
    lr: float = field(default=3e-3, validator=must(lambda lr: 0 < lr <= 10, "above 0, up to 10"))
    warmup: float = field(default=0.1, validator=FRACTION)
    schedule: Schedule = "linear"
    rank: int = field(default=8, validator=POSITIVE)
    alpha: int = field(default=16, validator=POSITIVE)
    dropout: float = field(default=0.0, validator=FRACTION)
    targets: str | tuple[str, ...] | None = None
    rslora: bool = False
    weight_decay: float = field(default=0.0, validator=FRACTION)
    max_grad_norm: float | None = field(default=1.0, validator=_POSITIVE_OR_NULL)
    validate_every: int | None = field(default=None, validator=optional(POSITIVE))
    select: Literal["last", "best"] = "last"
    patience: int | None = field(default=None, validator=optional(POSITIVE))
    precision: Precision = "fp32"
    seed: int = field(default=0, validator=SEED)
    ranks: int = field(default=1, validator=POSITIVE)
    shard_base: bool = False
    delta: Literal["peft", "fused"] = "peft"
    packing: bool = True
    graphs: bool = False
    gradient_checkpointing: bool = False
    memory_gib: float | None = field(default=None, validator=optional(POSITIVE))
    checkpoint_every: int = field(default=50, validator=POSITIVE)
    snapshot_every: int | None = field(default=None, validator=optional(POSITIVE))

    def __attrs_post_init__(self) -> None:
        if self.steps and self.epochs:
            raise Invalid("epochs", "train.steps is set too: remove one of them, or set it to null")
        if not (self.steps or self.epochs):
            raise Invalid("steps", "it is null, so set train.epochs")
        target_names(self.targets)
        if self.is_chosen_on_validation and not self.validate_every:
            key = "patience" if self.patience else "select"
            raise Invalid(key, "it goes by the validation loss, so set train.validate_every")
        if self.delta == "fused" and self.precision != "bf16":
            raise Invalid("delta", "the fused layer needs train.precision: bf16")
        if self.memory_gib and self.gradient_checkpointing:
            raise Invalid(
                "memory_gib",
                "it chooses what to recompute: set train.gradient_checkpointing: false",
            )
        if self.graphs and (self.memory_gib or (self.gradient_checkpointing and self.dropout)):
            raise Invalid(
                "graphs",
                "a CUDA graph cannot go with train.memory_gib, and with "
                "train.gradient_checkpointing it needs train.dropout: 0",
            )
        if self.graphs and self.shard_base:
            raise Invalid("graphs", "a CUDA graph cannot hold the gathers of train.shard_base")
        # Under a token budget, each row may turn out to be a micro-batch.
        size = 1 if self.micro_batch_tokens else self.micro_batch or self.batch
        if self.ranks > (parts := math.ceil(self.batch / size)):
            raise Invalid("ranks", f"a step has only {parts} micro-batches to share out")

    def steps_in_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch)

    def steps_in_run(self, rows: int) -> int:
        """Unless `patience` stops it sooner."""
        # From the decimal that was written: in floats, 0.1 of 30 steps is over 3.
        return self.steps or math.ceil(Fraction(str(self.epochs)) * self.steps_in_epoch(rows))

    @property
    def gated(self) -> GatedTraining:
        decays, clips = self.weight_decay > 0, self.max_grad_norm is not None
        return GatedTraining(target_names(self.targets), self.rslora, decays, clips, self.graphs)

    @property
    def is_chosen_on_validation(self) -> bool:
        """Whether the validation rows decide which weights are kept."""
        return self.select == "best" or self.patience is not None

    def require_possible(self, runtime: Runtime) -> None:
        """Only the stage asks, for a frozen one keeps the settings of the GPU that it ran on."""
        self.require_arithmetic(runtime)
        if self.delta == "fused" and runtime.device == "cpu":
            raise Invalid("train.delta", "this setting needs runtime.device: cuda")

    def require_arithmetic(self, runtime: Runtime) -> None:
        """These hold on any device."""
        if runtime.portable and self.delta == "fused":
            raise Invalid("train.delta", "runtime.portable has no fused layer: set it to peft")
        if runtime.portable and self.shard_base:
            raise Invalid("train.shard_base", "this setting cannot go with runtime.portable")
        if runtime.portable and self.graphs and self.gradient_checkpointing:
            raise Invalid("train.graphs", "portable graphs cannot go with gradient_checkpointing")
        if self.graphs and runtime.portable and (self.packing or self.dropout):
            needs = "train.packing: false and train.dropout: 0"
            raise Invalid("train.graphs", f"with runtime.portable, CUDA graphs need {needs}")
        if self.graphs and not (runtime.portable or (self.delta == "fused" and self.packing)):
            needs = "train.delta: fused and train.packing: true"
            raise Invalid("train.graphs", f"CUDA graphs need {needs}")

    def require_validation_rows(self, data: Data) -> None:
        if self.validate_every and data.validation is None:
            raise Invalid(
                "train.validate_every",
                "there are no validation rows: set data.validation to a file, or to a share",
            )


def target_names(targets: str | tuple[str, ...] | None) -> tuple[str, ...] | None:
    """As `GatedTraining` has them. Whether the base has such layers is not known here."""
    names = (targets,) if isinstance(targets, str) else targets
    if names is None or [name.lower() for name in names] == [ALL_LINEAR]:
        return None
    linear = [name for name in names if "experts" not in name.split(".")]
    if not names or len(set(names)) < len(names) or (ALL_LINEAR in names and len(linear) > 1):
        raise Invalid(
            "targets",
            f"must be {ALL_LINEAR}, or one or more distinct names, found {list(names)}"
            + f"; only routed experts can stand beside {ALL_LINEAR}" * (ALL_LINEAR in names),
        )
    for name in names:
        if any(part.isdigit() for part in name.split(".")):
            raise Invalid(
                "targets",
                f"{name!r} picks a layer by its number, and the gates run on a model with fewer "
                "layers: give an ending that all layers share, such as self_attn.q_proj",
            )
    return tuple(sorted(names))
