"""The gates' outcomes as a receipt holds them: each gate's worst figure, and the full table."""

import csv
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.config import Runtime
from harness.config.structuring import unstructure
from harness.gates.engine.jobs import GATES, Job, Outcome, Status
from harness.gates.engine.report import Figure
from harness.gates.kernels import KERNEL_GATES
from harness.kernels.launch.launches import Launches
from harness.receipts.results import NONE_ALONE, GateResult, GateResults, WorstFigure
from harness.training.config import GatedTraining

Outcomes = Mapping[Job, Outcome]

_SEVERITY: tuple[Status, ...] = ("pass", "refused", "not run", "fail")
_FIGURES_NAMED = 8


def summarise(outcomes: Outcomes, backends: Sequence[str], command: str) -> GateResults:
    groups: dict[str, dict[Job, Outcome]] = defaultdict(dict)
    for job, outcome in outcomes.items():
        if not job.advisory:
            groups[job.title][job] = outcome
    gates = {title: _summarise_gate(group) for title, group in groups.items()}
    passed: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    launches = Launches()
    for title, group in groups.items():
        job = next(iter(group))
        if gates[title].status == "pass" and job.gate in KERNEL_GATES:
            passed[job.gate][job.variant.backend].append(job.variant.precision)
        # KDA shares kernels with GDN and keeps to the fixed rule, so it vouches for none of them.
        for outcome in group.values() if GATES[job.gate].follows_plan else ():
            launches.add(outcome.launches)
    bench = next((job.variant.bench for job in outcomes if job.gate not in KERNEL_GATES), None)
    unchecked = [] if "fla" in backends else ["fla was not checked: only the PyTorch path was"]
    if bench and not bench.family.is_bound:
        unchecked.append(NONE_ALONE)
    ran = {job.gate for job in outcomes}
    return GateResults(
        gates=gates,
        backends={kernel: dict(precisions) for kernel, precisions in passed.items()},
        launch_configs=launches.sorted_configs(),
        failures=[describe(job, outcomes[job], command) for job in blocking(outcomes)],
        warnings=[
            describe(job, outcome, command)
            for job, outcome in outcomes.items()
            if job.advisory and outcome.status != "pass"
        ],
        unchecked=unchecked,
        training=unstructure(evolve(bench.training, graphs="graphs" in ran)) if bench else None,
    )


def check_command(
    runtime: Runtime, seed: int, training: GatedTraining, **paths: Path | None
) -> str:
    """The start of a `harness check` that sets up the same bench."""
    words = ["harness", "check", "--device", runtime.device, "--threads", str(runtime.threads)]
    words += ["--seed", str(seed)]
    for flag, path in paths.items():
        words += [f"--{flag}", str(path)] if path else []
    words += [word for target in training.targets or () for word in ("--target", target)]
    switches = {
        "--rslora": training.rslora,
        "--weight-decay": training.decays,
        "--no-clipping": not training.clips,
        "--graphs": training.graphs,
        "--portable": runtime.portable,
    }
    return shlex.join(words + [flag for flag, is_on in switches.items() if is_on])


def blocking(outcomes: Outcomes) -> list[Job]:
    """The cases that keep the gates from passing; of one gate's like obstacles, the first."""
    in_bf16 = {
        (job.mode, job.gate, job.case, job.variant.backend)
        for job, outcome in outcomes.items()
        if job.variant.precision == "bf16" and outcome.status == "pass"
    }
    jobs: dict[object, Job] = {}
    for job, outcome in outcomes.items():
        # Where a kernel says that it takes no FP32, BF16 decides alone.
        excused = (job.mode, job.gate, job.case, job.variant.backend) in in_bf16
        if job.advisory or (outcome.status == "refused" and excused):
            continue
        if outcome.status != "pass":
            jobs.setdefault(job if outcome.status == "fail" else (job.title, outcome.obstacle), job)
    return list(jobs.values())


def describe(job: Job, outcome: Outcome, command: str) -> str:
    heading, again = job.name, f"{command} --case {job.name}"
    if outcome.status != "fail":
        return f"{heading}: not run: {outcome.obstacle}\n  run it again: {again}"
    lines = [str(figure) for figure in _worst_of_each_tensor(outcome)] or ["nothing was compared"]
    if job.mode == "parity" and len(lines) > _FIGURES_NAMED:
        lines[_FIGURES_NAMED:] = [f"and {len(lines) - _FIGURES_NAMED} more tensors"]
    return "\n  ".join([f"{heading}: failed", *lines, f"run it again: {again}"])


def write_table(path: Path, outcomes: Outcomes) -> None:
    columns = ("mode", "gate", "case", "tensor", "at", "measure", "value", "bound", "passed")
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, (*columns, "detail"), lineterminator="\n")
        writer.writeheader()
        for job, outcome in outcomes.items():
            case = {"mode": job.mode, "gate": job.title, "case": job.case}
            for figure in outcome.report.figures:
                writer.writerow(
                    case | _plain(figure) | {"passed": figure.passed, "detail": figure.detail}
                )


def _worst_of_each_tensor(outcome: Outcome) -> list[Figure]:
    worst: dict[str, Figure] = {}
    for figure in sorted(outcome.report.failures, key=lambda figure: -figure.share_of_bound):
        worst.setdefault(figure.tensor, figure)
    return list(worst.values())


def _summarise_gate(group: Outcomes) -> GateResult:
    first, outcomes = next(iter(group)), group.values()
    how = "interpreted" if first.variant.device == "cpu" else "compiled"
    figures = [(job.case, one.report.worst) for job, one in group.items() if one.report.figures]
    worst = max(figures, key=lambda pair: pair[1].share_of_bound, default=None)
    notes: Counter[str] = Counter()
    for outcome in outcomes:
        notes.update(outcome.report.notes)
    return GateResult(
        status=max((outcome.status for outcome in outcomes), key=_SEVERITY.index),
        cases=len(group),
        tensors=sum(outcome.report.tensors for outcome in outcomes),
        launches=sum(one.launches.counts.total() for one in outcomes) if first.is_triton else None,
        triton=how if first.is_triton else None,
        cause=next((outcome.obstacle for outcome in outcomes if outcome.obstacle), None),
        worst=WorstFigure(case=worst[0], **_plain(worst[1])) if worst else None,
        extra=dict(notes),
    )


def _plain(figure: Figure) -> dict[str, Any]:
    def short(value: float) -> float:
        return value if isinstance(value, int) else float(f"{value:.3g}")

    plain = {
        "tensor": figure.tensor,
        "measure": figure.measure,
        "value": short(figure.value),
        "bound": short(figure.bound),
    }
    if figure.where:
        plain["at"] = ", ".join(f"{name} {index}" for name, index in figure.where.items())
    return plain
