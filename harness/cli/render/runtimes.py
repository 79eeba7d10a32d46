"""The wording of where a run ran, and under which gates."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.cli.render.text import Row, shown, some
from harness.project.params import flatten
from harness.receipts.findings import differences
from harness.review.audit.trace import CitedGate, Statuses, Trace

Values = Mapping[str, Any]


def runtime_lines(trace: Trace) -> Iterator[str]:
    own = _runtime(trace.runtime)
    yield from own
    for stage in trace.lineage:
        if stage.id in trace.gate_ids.values():
            lines = _runtime(stage.runtime)
            yield from (f"{stage.stage}: {line}" for line in lines if line not in own)


def gate_lines(gates: Mapping[str, Statuses]) -> Iterator[str]:
    for stage, statuses in gates.items():
        for status in dict.fromkeys(map(str, statuses.values())):
            names = [name for name, own in statuses.items() if str(own) == status]
            yield f"{stage}: {len(names)} {status}: {some(names, 6)}"


def training_rows(trace: Trace) -> Iterator[Row]:
    """Only what is not as for the run itself."""
    training = trace.training
    if not training:
        return
    for segment in training.segments:
        steps = f"steps {shown(segment.first)} to {shown(segment.last)}"
        lines = [*_elsewhere(segment.runtime, trace.runtime), *_cited(segment.gates)]
        lines += [backends(segment.backends)] if segment.backends else []
        yield from (("segment", f"{steps}: {line}") for line in lines)
    if training.segments:
        yield "segment", "resumed on another runtime, so no rerun is said to give the same bits"
        return
    if training.runtime != trace.runtime:
        yield from (("trained on", x) for x in _elsewhere(training.runtime, trace.runtime))
    if {stage: gate.id for stage, gate in training.gates.items()} != trace.gate_ids:
        yield from (("trained under", line) for line in _cited(training.gates))


def backends(ran: Values) -> str:
    def describe(how: Any) -> str:
        if isinstance(how, dict) and "calls" in how:
            return f"{how.get('backend')} ({shown(how['calls'])} calls)"
        return "/".join(how) if isinstance(how, dict) else shown(how)

    return ", ".join(f"{kernel} {describe(how)}" for kernel, how in ran.items())


def _cited(gates: Mapping[str, CitedGate]) -> list[str]:
    by_name = {f"{stage} {shown(gate.id)}": gate.statuses for stage, gate in gates.items()}
    return list(gate_lines(by_name)) or ["no gate"]


def _elsewhere(runtime: Values, own: Values) -> list[str]:
    """Two runtimes that read alike are told apart by the keys in which they differ."""
    lines = _runtime(runtime)
    if lines != _runtime(own):
        return lines
    sides = ({k: v for k, v in flatten(side).items() if v != {}} for side in (runtime, own))
    other = [f"{one.name} {shown(one.expected)}" for one in differences("", "", *sides)]
    return [*lines, f"but with {some(other)}"] if other else lines


def _runtime(runtime: Values) -> list[str]:
    flat = flatten(runtime)
    device = flat.get("gpu.name") or flat.get("cpu.model")
    machine = [f"{flat.get('device')} ({device})", f"Python {flat.get('python')}"]
    machine += [f"threads {flat['threads']}"] if "threads" in flat else []
    machine += [f"driver {flat['gpu.driver']}"] if "gpu.driver" in flat else []
    machine += ["taken from PATH"] if flat.get("python_from") == "PATH" else []
    packages = [
        f"{key.split('.')[1]} {version}"
        for key, version in flat.items()
        if key.startswith("packages.") and key.endswith(".version")
    ]
    return [", ".join(machine), *([", ".join(packages)] if packages else [])]
