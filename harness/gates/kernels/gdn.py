"""Gated DeltaNet: fla's `chunk_gated_delta_rule`, and the PyTorch path of transformers."""

from functools import partial
from itertools import pairwise

from torch import Tensor

from harness.gates.engine.execution import Function, Workload
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant, each_backend
from harness.gates.engine.report import Report
from harness.gates.kernels.rule_cases import CASES, OUTPUTS, Case, check_rule, draw, repeated_case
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
    kernel = backends.gdn(variant.backend, variant.device)
    return check_rule(kernel, chunked_delta_rule, case, draw(case, variant))


def _packed_kernel(variant: Variant) -> Function:
    rule = backends.packed_gdn(variant.backend, variant.device)

    def kernel(cu_seqlens: Tensor, **given: Tensor) -> Tensor:
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        return rule(Packing.of(lengths, variant.device), *given.values())

    return kernel


def _check_packed(variant: Variant) -> Report:
    case = Case((1, 70) if variant.device == "cpu" else (3, 130, 1, 64, 20))
    inputs = draw(case, variant)
    return check_rule(_packed_kernel(variant), chunked_delta_rule, case, inputs, with_state=False)


def _workload(variant: Variant) -> Workload:
    inputs = draw(repeated_case(variant), variant)
    return Workload(backends.gdn(variant.backend, variant.device), inputs, OUTPUTS)


def _packed_workload(variant: Variant) -> Workload:
    return Workload(_packed_kernel(variant), draw(Case((2000, 3, 1400)), variant))


def _repeats(variant: Variant) -> RepeatCases:
    """Packed rows are compiled apart, and a race needs a full GPU to show."""
    is_compiled = (variant.device, variant.backend) == ("cuda", "fla")
    return {"past-boundary": _workload} | ({"packed": _packed_workload} if is_compiled else {})


GATE = Gate("gdn", each_backend, _cases, _repeats, triton={"fla": backends.LAUNCH_EVIDENCE["gdn"]})
