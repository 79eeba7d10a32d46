"""Kimi Delta Attention: our chunked form in float64, then fla's `chunk_kda`."""

from collections.abc import Sequence
from functools import partial

import torch
from attrs import evolve
from torch.autograd.gradcheck import GradcheckError

from harness.gates.engine.execution import Function, Workload
from harness.gates.engine.gate import Gate, ParityCases, Variant, each_backend
from harness.gates.engine.report import Figure, Report
from harness.gates.kernels.rule_cases import (
    CASES,
    OUTPUTS,
    Case,
    Heads,
    check_rule,
    draw,
    repeated_case,
)
from harness.kernels import backends
from harness.kernels.chunked_rule import chunked_delta_rule

_SMALL_HEADS, _SMALL_CHUNK = Heads(2, 4, 8, 8), 8
_CASES = {"gate-in-kernel": Case((70,), gate_in_kernel=True)} | CASES


def _variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    # The chunked form calibrates fla's bounds, so it is checked whichever back ends are asked for.
    return [("torch", "fp64"), *each_backend(device, [name for name in wanted if name == "fla"])]


def _cases(variant: Variant) -> ParityCases:
    cases: ParityCases = {name: partial(_check, case) for name, case in _CASES.items()}
    if variant.backend == "fla":
        return cases
    return {"gradcheck": _gradcheck, "four-chunks": partial(_check, Case((32,), rows=2)), **cases}


def _kernel_and_heads(variant: Variant) -> tuple[Function, Heads]:
    if variant.backend == "torch":
        return partial(chunked_delta_rule, chunk_size=_SMALL_CHUNK), _SMALL_HEADS
    # Qwen3.5 has no KDA layer to take sizes from, and the interpreter pays for each channel block.
    heads = Heads(1, 2, 32, 32) if variant.device == "cpu" else Heads.of_model(variant).grouped()
    return backends.fla_kda(variant.device), heads


def _check(case: Case, variant: Variant) -> Report:
    kernel, heads = _kernel_and_heads(variant)
    baseline = chunked_delta_rule if variant.backend == "fla" else None
    return check_rule(kernel, baseline, case, draw(case, variant, heads, by_channel=True))


def _gradcheck(variant: Variant) -> Report:
    inputs = draw(Case((16,), state=True), variant, Heads(1, 2, 4, 4), by_channel=True)
    problem = ""
    try:
        torch.autograd.gradcheck(
            partial(chunked_delta_rule, chunk_size=4),
            tuple(tensor.requires_grad_() for tensor in inputs.values()),
            eps=1e-6,
            atol=1e-4,
            rtol=1e-3,
        )
    except GradcheckError as error:
        problem = f"{str(error).splitlines()[0]} the inputs being {', '.join(inputs)}"
    return Report([Figure("jacobian", "mismatches", int(bool(problem)), 0, detail=problem)])


def _workload(variant: Variant) -> Workload:
    kernel, heads = _kernel_and_heads(variant)
    case = evolve(repeated_case(variant), gate_in_kernel=True)
    return Workload(kernel, draw(case, variant, heads, by_channel=True), OUTPUTS)


GATE = Gate(
    "kda",
    _variants,
    parity=_cases,
    repeat=lambda _: {"gate-in-kernel": _workload},
    triton={"fla": backends.LAUNCH_EVIDENCE["kda"]},
    follows_plan=False,
)
