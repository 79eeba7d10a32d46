"""What a built-in gate consists of."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from attrs import field, frozen
from torch import Tensor

from harness.config import Runtime
from harness.gates.engine.execution import Inputs, Workload
from harness.gates.engine.report import Report
from harness.models.families.interface import ModelFamily
from harness.models.families.qwen3_5 import Qwen35
from harness.models.shapes import Shapes
from harness.training.config import GatedTraining

_DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}


@frozen
class Bench:
    """What all the gates of one run have in common."""

    runtime: Runtime
    shapes: Shapes = field(factory=Shapes)
    seed: int = 0
    tiny: Path | None = None
    """The model gates' weights; without it they are Qwen3.5's, drawn from the seed."""
    family: ModelFamily = field(factory=Qwen35)
    remote_code: bool = False
    output_layer: bool = True
    """Whether the task uses it, so that it is gated."""
    plan: tuple[tuple[str, str], ...] = ()
    """The kernel plan's launch configs, by kernel. They hold in BF16."""
    training: GatedTraining = field(factory=GatedTraining)
    quantize: bool = False
    """Whether the base is held in NF4."""


@frozen
class Variant:
    """One back end at one precision."""

    bench: Bench
    backend: str
    precision: str

    @property
    def device(self) -> str:
        return self.bench.runtime.device

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def wide(self) -> torch.dtype:
        """The type of decays and states, which stay in FP32 beside BF16 activations."""
        return torch.promote_types(self.dtype, torch.float32)

    def put(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        """Inputs are drawn on the CPU, from torch's generator, which each case starts seeded."""
        return tensor.to(self.device, self.wide if wide else self.dtype)


ParityCases = Mapping[str, Callable[[Variant], Report]]
RepeatCases = Mapping[str, Callable[[Variant], Workload]]


@frozen
class Gate:
    name: str
    variants: Callable[[str, Sequence[str]], list[tuple[str, str]]]
    """From the device and `kernels.backends`, each (back end, precision) to run."""
    parity: Callable[[Variant], ParityCases] = lambda _: {}
    repeat: Callable[[Variant], RepeatCases] = lambda _: {}
    triton: Mapping[str, tuple[str, ...]] = field(factory=dict)
    """For each back end that is written in Triton, parts of the names of kernels that every case
    must launch. Such a back end runs with pinned configs, and on a CPU in the interpreter."""
    advisory: tuple[str, ...] = ()
    """Cases of a use that no training here makes: a failure is recorded, and stops nothing."""
    follows_plan: bool = True
    """Not for a kernel that the plan never timed, though it may share parts with one it did."""
    compiles_ahead: bool = True
    """Whether its cases may first run with no kernel launched, to learn which ones to compile."""


def each_backend(device: str, backends: Sequence[str]) -> list[tuple[str, str]]:
    """Both precisions, but for fla on a CPU: Triton's interpreter gets BF16 wrong."""
    return [
        (backend, precision)
        for backend in backends
        for precision in ("fp32", "bf16")
        if (device, backend, precision) != ("cpu", "fla", "bf16")
    ]


def with_triton(device: str, backends: Sequence[str]) -> list[tuple[str, str]]:
    """Our own Triton kernels go with fla, as the sign that Triton is wanted."""
    wanted = each_backend(device, [name for name in backends if name == "fla"])
    return [("fused", precision) for _, precision in wanted]


def fused_product(device: str, backends: Sequence[str]) -> list[tuple[str, str]]:
    """The interpreter has no BF16, so on a CPU the product gets BF16 values held in FP32."""
    return with_triton(device, backends)[-1:]


def present(axes: Mapping[str, str], inputs: Inputs, outputs: Sequence[str]) -> dict[str, str]:
    """The axes of those of a kernel's optional tensors that this case has."""
    return {name: letters for name, letters in axes.items() if name in (*inputs, *outputs)}
