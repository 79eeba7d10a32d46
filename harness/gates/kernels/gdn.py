"""Gated DeltaNet: fla's `chunk_gated_delta_rule`, and the PyTorch path of transformers."""

from functools import partial

from harness.gates.gate import Gate, ParityCases, Variant, Workload, each_backend
from harness.gates.kernels.rule_cases import (
    CASES,
    OUTPUTS,
    Case,
    Heads,
    check_rule,
    draw,
    repeated_case,
)
from harness.gates.report import Report
from harness.kernels import backends
from harness.kernels.chunked_rule import chunked_delta_rule


def _cases(variant: Variant) -> ParityCases:
    return {
        name: partial(_check, case)
        for name, case in CASES.items()
        if variant.backend == "fla" or len(case.lengths) == 1  # the PyTorch path cannot pack
    }


def _check(case: Case, variant: Variant) -> Report:
    inputs = draw(case, Heads.of_model(variant), variant, by_channel=False)
    kernel = backends.gdn(variant.backend, variant.device)
    return check_rule(kernel, chunked_delta_rule, case, inputs)


def _workload(variant: Variant) -> Workload:
    inputs = draw(repeated_case(variant), Heads.of_model(variant), variant, by_channel=False)
    return Workload(backends.gdn(variant.backend, variant.device), inputs, OUTPUTS)


GATE = Gate(
    "gdn",
    each_backend,
    parity=_cases,
    repeat=lambda _: {"past-boundary": _workload},
    triton={"fla": backends.LAUNCH_EVIDENCE["gdn"]},
)
