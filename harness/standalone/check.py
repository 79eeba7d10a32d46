"""The gates alone, with no DVC project: what `harness check` runs."""

import sys
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from attrs import evolve, field, frozen

from harness.config import GENERIC, Runtime
from harness.errors import GateFailed, UsageError, worst_exit_code
from harness.gates.engine import results
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import MODEL, Job, kernels_to_gate, plan
from harness.gates.engine.results import Outcomes
from harness.gates.engine.running import run_jobs
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model.setup import require_targets
from harness.identity.base import read_config
from harness.identity.packages import ALL_PACKAGES
from harness.identity.runtime import require_device
from harness.kernels.launch.plan import read_plan
from harness.kernels.portable import PORTABLE
from harness.models.determinism import set_determinism
from harness.models.families import family_of, require_portable
from harness.models.families.qwen3_5 import Qwen35
from harness.models.loading import read_text_config
from harness.models.shapes import Shapes, read_shapes
from harness.project.dvc_yaml import Declaration, Project
from harness.receipts.findings import Finding
from harness.receipts.results import GateResults
from harness.recording.stage import record
from harness.standalone.coverage import Coverage, cover
from harness.training.config import GatedTraining
from harness.training.graphs import require_capturable

TABLE = "artifacts/check/figures.csv"
_BACKENDS = ("torch", "fla")


@frozen
class Request:
    runtime: Runtime
    kernels: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    model: Path | None = None
    tiny: Path | None = None
    seed: int = 0
    plan: Path | None = None
    training: GatedTraining = field(factory=GatedTraining)
    generic: bool = False
    remote_code: bool = False
    quantize: bool = False


@frozen
class Checked:
    results: GateResults
    findings: list[Finding]
    exit_code: int
    coverage: Coverage | None = None
    """Of the model that was named."""


@frozen
class _Config:
    runtime: Runtime
    kernels: tuple[str, ...]
    backends: tuple[str, ...]
    shapes: Shapes
    seed: int
    training: GatedTraining
    family: str
    remote_code: bool
    quantize: bool


def check(request: Request, *, receipt: bool) -> Checked:
    if receipt and request.cases:
        raise UsageError("a receipt vouches for whole gates, so --receipt cannot go with --case")
    require_device(request.runtime.device)
    set_determinism(request.runtime, request.seed)
    with tempfile.TemporaryDirectory() as scratch:
        bench, refusal = _bench(request, Path(scratch))
        config = _resolve(request, bench)
        checked = _run(request, config, _select(request, config, bench), receipt=receipt)
        if not request.model:
            return checked
        coverage = cover(bench, checked.results, request.model, refusal, whole=not request.cases)
        return evolve(checked, coverage=coverage)


def _run(request: Request, config: _Config, jobs: list[Job], *, receipt: bool) -> Checked:
    paths = {"model": request.model, "tiny": request.tiny, "plan": request.plan}
    if not receipt:
        return _conclude(run_jobs(jobs), config, paths)
    project, declared = Project.find(), Declaration("check", outs=(TABLE,))
    command, packages = ["harness", *sys.argv[1:]], ALL_PACKAGES
    outside = {role: path for role in ("tiny", "plan") if (path := paths[role])}
    recording = record(project, declared, None, command, packages, config=config, outside=outside)
    with suppress(GateFailed), recording as run:
        outcomes = run_jobs(jobs)
        results.write_table(run.output(project.root / TABLE), outcomes)
        # A receipt holds no path from outside the project.
        hidden = {flag: path and Path("<outside>", path.name) for flag, path in paths.items()}
        run.report(**_conclude(outcomes, config, hidden).results.as_json())
        checked = _conclude(outcomes, config, paths)
        if checked.exit_code:
            raise GateFailed("the gates did not pass")
    return checked


def _bench(request: Request, scratch: Path) -> tuple[Bench, str | None]:
    """With `--model`, its proxy is built in `scratch`. Gives why the pipeline would refuse it."""
    if request.model and request.tiny:
        raise UsageError("--tiny brings its own shapes, so it cannot go with --model")
    if request.generic and not request.model:
        raise UsageError("--family says how to run the model that --model names")
    device, model, tiny, refusal = request.runtime.device, request.model, request.tiny, None
    shapes = Shapes().for_device(device)
    if model:
        family, allowed = family_of(model, generic=request.generic), request.remote_code
        try:
            config = read_text_config(model, generic=request.generic, remote_code=allowed)
            family.write_proxy(model, config, scratch, device, request.seed, remote_code=allowed)
            tiny = scratch
        except UsageError as error:
            if not isinstance(family, Qwen35) and "model_type" in read_config(model):
                raise
            # Its sizes alone are enough for Qwen3.5's kernels.
            shapes, refusal = read_shapes(model).for_device(device), str(error)
    bench = Bench(
        request.runtime,
        read_shapes(tiny) if tiny else shapes,
        request.seed,
        tiny,
        family_of(tiny) if tiny else Qwen35(),
        remote_code=request.remote_code,
        plan=tuple(read_plan(request.plan, device).items()),
        training=request.training,
        quantize=request.quantize,
    )
    return bench, refusal


def _resolve(request: Request, bench: Bench) -> _Config:
    every_kernel = (*KERNEL_GATES, MODEL)
    for flag, given, known in (
        ("--kernel", request.kernels, every_kernel),
        ("--backend", request.backends, _BACKENDS),
    ):
        if unknown := [name for name in given if name not in known]:
            raise UsageError(f"{flag} {unknown[0]} is unknown: give {', '.join(known)}")
    backends = tuple(dict.fromkeys(request.backends or _BACKENDS))
    # It needs an extra, so it runs only where it is asked for.
    usual = tuple(name for name in every_kernel if name != "nf4" or request.quantize)
    if request.model and not (isinstance(bench.family, Qwen35) or request.cases):
        usual = (*kernels_to_gate(bench, "fla" if "fla" in backends else "torch"), MODEL)
    if request.runtime.portable:
        require_portable(bench.family, remote_code=request.remote_code)
        backends, usual = (PORTABLE,), (*kernels_to_gate(bench, PORTABLE), MODEL)
        if request.quantize:
            raise UsageError("--portable cannot go with --quantize")
        if request.backends or request.plan or not {*request.kernels} <= {*usual}:
            raise UsageError(
                f"--portable takes no --backend or --plan, and only {', '.join(usual)}"
            )
    kernels = tuple(dict.fromkeys(request.kernels or usual))
    settings = (request.seed, request.training, bench.family.name, request.remote_code)
    return _Config(request.runtime, kernels, backends, bench.shapes, *settings, request.quantize)


def _select(request: Request, config: _Config, bench: Bench) -> list[Job]:
    if MODEL in config.kernels:
        require_targets(bench)
    if request.training.graphs and not request.runtime.portable:
        if request.runtime.device != "cuda" or "fla" not in config.backends:
            raise UsageError("--graphs needs --device cuda and the back end fla")
        require_capturable(bench.family, "fla")
    jobs = plan("parity", bench, config.kernels, config.backends)
    jobs += plan("repeat", bench, config.kernels, config.backends)
    for kernel in request.kernels:
        if kernel != MODEL and not any(job.gate == kernel for job in jobs):
            raise UsageError(f"--kernel {kernel} is written in Triton: it needs --backend fla")
    for pattern in request.cases:
        if not any(fnmatchcase(job.name, pattern) for job in jobs):
            raise UsageError(f"--case {pattern} matches no case; one is named {jobs[0].name}")
    if not request.cases:
        return jobs
    chosen = (job for job in jobs if any(fnmatchcase(job.name, case) for case in request.cases))
    return [evolve(job, advisory=False) for job in chosen]


def _conclude(outcomes: Outcomes, config: _Config, paths: dict[str, Path | None]) -> Checked:
    command = results.check_command(config.runtime, config.seed, config.training, **paths)
    if paths["model"] and config.family == GENERIC:
        command += f" --family {GENERIC}"
    command += " --remote-code" * config.remote_code + " --quantize nf4" * config.quantize
    summary = results.summarise(outcomes, config.backends, command)
    findings = []
    for job in results.blocking(outcomes):
        outcome, text = outcomes[job], results.describe(job, outcomes[job], command)
        tensors = sorted({figure.tensor for figure in outcome.report.failures})
        kind = "gate-failed" if outcome.status == "fail" else "not-run"
        details = {"tensors": tensors, "message": text}
        findings.append(Finding(kind, job.mode, job.name, "pass", outcome.status, details))
    codes = (1 if finding.kind == "gate-failed" else 3 for finding in findings)
    return Checked(
        evolve(summary, shapes=config.shapes.as_json()), findings, worst_exit_code(codes)
    )
