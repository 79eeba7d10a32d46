"""Gated DeltaNet: fla's `chunk_gated_delta_rule`, and the PyTorch path of transformers."""

from functools import partial
from itertools import pairwise

from torch import Tensor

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
from harness.kernels.packing import Packing


def _cases(variant: Variant) -> ParityCases:
    shared: ParityCases = {
        name: partial(_check, case)
        for name, case in CASES.items()
        if variant.backend == "fla" or len(case.lengths) == 1  # the PyTorch path cannot pack
    }
    return {**shared, "packed-as-in-training": _check_packed}


def _check(case: Case, variant: Variant) -> Report:
    inputs = draw(case, Heads.of_model(variant), variant, by_channel=False)
    kernel = backends.gdn(variant.backend, variant.device)
    return check_rule(kernel, chunked_delta_rule, case, inputs)


def _check_packed(variant: Variant) -> Report:
    rule = backends.packed_gdn(variant.backend, variant.device)

    def kernel(cu_seqlens: Tensor, **given: Tensor) -> Tensor:
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        return rule(Packing.of(lengths, variant.device), *given.values())

    case = Case((1, 70) if variant.device == "cpu" else (3, 130, 1, 64, 20))
    inputs = draw(case, Heads.of_model(variant), variant, by_channel=False)
    return check_rule(kernel, chunked_delta_rule, case, inputs, with_state=False)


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
