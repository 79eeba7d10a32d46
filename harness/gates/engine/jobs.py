"""One case of one gate, as a worker process runs it."""

import gc
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal

import torch
from attrs import evolve, field, frozen

from harness.errors import GateFailed, HarnessError, KernelDidNotRun
from harness.gates.engine.execution import Workload, fresh_memory_as_nan
from harness.gates.engine.gate import Gate, Variant
from harness.gates.engine.report import Report, fault
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model import MODEL_GATES
from harness.gates.repeat import Observation, observe, repeat_here
from harness.kernels.launch.launches import Launches, pinned_launches, planned
from harness.kernels.launch.packages import require_triton
from harness.models.determinism import set_determinism

Mode = Literal["parity", "repeat"]
Status = Literal["pass", "fail", "not run", "refused"]

GATES: dict[str, Gate] = KERNEL_GATES | {gate.name: gate for gate in MODEL_GATES}
_REFUSES_FP32 = re.compile(r"No available kernel|not support\w* (torch\.)?(float32|fp32)", re.I)
_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.@+-]+/)+")


@frozen
class Job:
    mode: Mode
    gate: str
    case: str
    variant: Variant
    advisory: bool = False

    @property
    def title(self) -> str:
        return f"{self.gate}/{self.variant.backend}/{self.variant.precision}"

    @property
    def name(self) -> str:
        return f"{self.mode}/{self.title}/{self.case}"

    def workload(self) -> Workload:
        return GATES[self.gate].repeat(self.variant)[self.case](self.variant)


@frozen
class Outcome:
    report: Report = field(factory=lambda: Report(()))
    launches: Launches = field(factory=Launches)
    observation: Observation | None = None
    """A repeat case's first run, to compare with a fresh process."""
    obstacle: str = ""
    """Why the case did not run."""
    refused: bool = False

    @property
    def status(self) -> Status:
        if self.report.failures:
            return "fail"
        if self.obstacle:
            return "refused" if self.refused else "not run"
        return "pass" if self.report.figures else "fail"


def run_job(job: Job) -> Outcome:
    def parity() -> Outcome:
        return Outcome(GATES[job.gate].parity(job.variant)[job.case](job.variant))

    def repeat() -> Outcome:
        first, figures = repeat_here(job.workload())
        return Outcome(Report(figures), observation=first)

    return _witnessed(job, parity if job.mode == "parity" else repeat)


def run_once(job: Job) -> Outcome:
    """A repeat case's run in the fresh process."""
    return _witnessed(job, lambda: Outcome(observation=observe(job.workload())))


def could_not_run(error: BaseException) -> Outcome:
    message = " ".join(str(error).split())
    cause = message if isinstance(error, HarnessError) else f"{type(error).__name__}: {message}"
    # This goes into a receipt, which holds no absolute path.
    return Outcome(obstacle=_FOLDERS.sub("", cause)[:400] or type(error).__name__)


def _witnessed(job: Job, work: Callable[[], Outcome]) -> Outcome:
    """Run the work, with proof that the back end's Triton kernels were the ones that did it."""
    variant = job.variant
    expected = GATES[job.gate].triton.get(variant.backend, ())
    launches = Launches()
    try:
        set_determinism(variant.bench.runtime, variant.bench.seed)
        with ExitStack() as stack:
            stack.enter_context(fresh_memory_as_nan())
            if variant.precision == "bf16" and GATES[job.gate].follows_plan:
                stack.enter_context(planned(dict(variant.bench.plan)))
            if variant.backend in GATES[job.gate].triton:
                require_triton(variant.device)
                launches = stack.enter_context(pinned_launches())
            outcome = work()
    except GateFailed as failure:
        outcome = Outcome(failure.report)
    except KernelDidNotRun as error:
        return Outcome(Report([fault("back end", str(error))]), launches)
    except Exception as error:  # whatever a kernel raises is reported, and never passes
        refused = (variant.device, variant.precision) == ("cuda", "fp32")
        return evolve(
            could_not_run(error), refused=refused and bool(_REFUSES_FP32.search(str(error)))
        )
    finally:
        if torch.cuda.is_initialized():
            gc.collect()  # the other workers share this GPU
            torch.cuda.empty_cache()
    unseen = [
        fault("back end", f"silent fallback: no Triton kernel named *{name}* was launched")
        for name in expected
        if not launches.matching(name)
    ]
    report = evolve(outcome.report, figures=(*outcome.report.figures, *unseen))
    return evolve(outcome, report=report, launches=launches)
