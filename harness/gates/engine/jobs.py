"""The gates' cases: plan them, and run one."""

import gc
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal

import torch
from attrs import evolve, field, frozen

from harness.errors import GateFailed, HarnessError, KernelDidNotRun, one_line
from harness.gates.engine.execution import Workload, fresh_memory_as_nan
from harness.gates.engine.gate import Bench, Gate, Variant
from harness.gates.engine.report import Report, fault
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model import MODEL_GATES
from harness.gates.repeat import FRESH, Observation, compare_bits, observe, repeat_in_process
from harness.kernels.hiding import import_transformers
from harness.kernels.launch.launches import Launches, pinned_launches, planned
from harness.kernels.launch.sharing import compiling_in_background, share_compiles
from harness.kernels.packages import require_triton
from harness.kernels.portable import PORTABLE
from harness.models.determinism import set_determinism
from harness.recording.tuning import keep_freed_memory

Mode = Literal["parity", "repeat"]
Status = Literal["pass", "fail", "not run", "refused"]

GATES: dict[str, Gate] = KERNEL_GATES | {gate.name: gate for gate in MODEL_GATES}
_REFUSES_FP32 = re.compile(r"No available kernel|not support\w* (torch\.)?(float32|fp32)", re.I)
_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.@+-]+/)+")
MODEL = "model"
"""Stands for all the model gates, where kernels are named."""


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

    @property
    def is_triton(self) -> bool:
        return self.variant.backend in GATES[self.gate].triton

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
    def work() -> Outcome:
        if job.mode == "parity":
            return Outcome(GATES[job.gate].parity(job.variant)[job.case](job.variant))
        first, figures = repeat_in_process(job.workload())
        return Outcome(Report(figures), observation=first)

    return _witnessed(job, work)


def run_once(job: Job) -> Outcome:
    """A repeat case's run in the fresh process."""
    return _witnessed(job, lambda: Outcome(observation=observe(job.workload())))


def order_kernels(job: Job) -> None:
    """Start compiling the case's Triton kernels, by a run whose outcome means nothing."""
    set_determinism(job.variant.bench.runtime, job.variant.bench.seed)
    with compiling_in_background():
        run_job(job)


def could_not_run(error: BaseException) -> Outcome:
    message = one_line(error)
    cause = message if isinstance(error, HarnessError) else f"{type(error).__name__}: {message}"
    # This goes into a receipt, which holds no absolute path.
    return Outcome(obstacle=_FOLDERS.sub("", cause)[:400] or type(error).__name__)


def _witnessed(job: Job, work: Callable[[], Outcome]) -> Outcome:
    """Run the work, with proof that the back end's Triton kernels were the ones that did it."""
    gate, variant = GATES[job.gate], job.variant
    launches = Launches()
    try:
        import_transformers()
        keep_freed_memory()
        set_determinism(variant.bench.runtime, variant.bench.seed)
        with ExitStack() as stack:
            stack.enter_context(fresh_memory_as_nan())
            if variant.precision == "bf16" and gate.follows_plan:
                stack.enter_context(planned(dict(variant.bench.plan)))
            if job.is_triton:
                require_triton(variant.device)
                if variant.device == "cuda":
                    share_compiles()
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
            gc.freeze()  # or each collection would walk all of torch and transformers again
            torch.cuda.empty_cache()
    unseen = [
        fault("back end", f"silent fallback: no Triton kernel named *{name}* was launched")
        for name in gate.triton.get(variant.backend, ())
        if not launches.matching(name)
    ]
    report = evolve(outcome.report, figures=(*outcome.report.figures, *unseen))
    return evolve(outcome, report=report, launches=launches)


def kernels_to_gate(bench: Bench, use: str) -> list[str]:
    """Both delta layers, whichever is used, so that `train` and `evaluate` rerun no gate."""
    device = bench.runtime.device
    delta = "fused" if device == "cuda" and use != PORTABLE else "peft"
    return [*bench.family.backends(use, device, "bf16", delta), "delta", *["nf4"] * bench.quantize]


def plan(mode: Mode, bench: Bench, kernels: Sequence[str], backends: Sequence[str]) -> list[Job]:
    gates = [gate for name in kernels for gate in (MODEL_GATES if name == MODEL else [GATES[name]])]
    jobs = []
    for gate in gates:
        # A decoder of attention alone has no kernel of fla's, whatever is asked for.
        is_plain = gate in MODEL_GATES and not bench.family.own_kernels("fla")
        is_plain = is_plain and PORTABLE not in backends
        wanted = list(dict.fromkeys(["torch", *backends])) if is_plain else backends
        for backend, precision in gate.variants(bench.runtime.device, wanted):
            if is_plain and backend == "fla":
                continue
            variant = Variant(bench, backend, precision)
            cases = gate.parity(variant) if mode == "parity" else gate.repeat(variant)
            jobs += [Job(mode, gate.name, case, variant, case in gate.advisory) for case in cases]
    return jobs


def with_fresh_run(outcome: Outcome, fresh: Outcome) -> Outcome:
    figures = [*outcome.report.figures, *fresh.report.figures]
    if outcome.observation and fresh.observation:
        figures += compare_bits(outcome.observation, fresh.observation, FRESH)
    report = evolve(outcome.report, figures=tuple(figures))
    obstacle = fresh.obstacle and f"in {FRESH}: {fresh.obstacle}"
    return evolve(outcome, report=report, obstacle=obstacle, observation=None)
