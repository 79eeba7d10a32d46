"""The gated delta rules, which share their hard cases: Gated DeltaNet and Kimi Delta Attention."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant, each_backend, present
from harness.gates.engine.report import Figure, Report
from harness.gates.parity import check_parity
from harness.kernels import backends, references
from harness.kernels.backends import LAUNCH_EVIDENCE
from harness.kernels.chunked_rule import chunked_delta_rule
from harness.kernels.packing import Packing

_OUTPUTS = ("output", "final_state")


@frozen
class Heads:
    keys: int
    values: int
    key_size: int
    value_size: int

    @classmethod
    def of_model(cls, variant: Variant) -> "Heads":
        shapes = variant.bench.shapes
        return cls(
            shapes.linear_num_key_heads,
            shapes.linear_num_value_heads,
            shapes.linear_key_head_dim,
            shapes.linear_value_head_dim,
        )

    def grouped(self) -> "Heads":
        """It takes two groups, of two value heads or more, to show a head in the wrong one."""
        keys = max(self.keys, 2)
        return evolve(self, keys=keys, values=keys * max(self.values // self.keys, 2))


@frozen
class Case:
    lengths: tuple[int, ...]
    """Several lengths are packed into one row."""
    rows: int = 1
    decay: float = 0.1
    """The log decay of a step is drawn from 0 down to minus this."""
    state: bool = False
    grouped: bool = False
    inputs: Layout = "dense"
    gradients: Layout = "dense"
    gate_in_kernel: bool = False
    most_beta: float = 1.0


# Those that compile kernels of their own come first, so that they start first.
_CASES = {
    "packed": Case((3, 66, 20), state=True),
    "initial-state": Case((70,), decay=0.02, state=True),
    "past-boundary": Case((65,)),
    "length-1": Case((1,), state=True),
    "under-chunk": Case((37,), rows=2),
    "on-boundary": Case((64,)),
    "grouped-heads": Case((19,), grouped=True),
    "non-contiguous": Case((21,), inputs="sliced", gradients="transposed"),
    "non-contiguous-transposed": Case((21,), inputs="transposed", gradients="sliced"),
    "strong-decay": Case((70,), decay=6.0),
    "weak-decay": Case((150,), decay=0.001),
}


def _repeated_case(variant: Variant) -> Case:
    """On a GPU, long enough to fill it: that is where races show."""
    length, rows = (1000, 2) if variant.device == "cuda" else (65, 1)
    return Case((length,), rows, state=True)


def _draw(
    case: Case, variant: Variant, heads: Heads | None = None, *, by_channel: bool = False
) -> dict[str, Tensor]:
    heads = heads or Heads.of_model(variant)
    heads = heads.grouped() if case.grouped else heads
    steps, put = (case.rows, sum(case.lengths)), variant.put
    decays = (*steps, heads.values, *([heads.key_size] if by_channel else []))
    inputs = {
        "q": put(torch.randn(*steps, heads.keys, heads.key_size)),
        # Keys that lean one way interfere, as real ones do; independent ones are near orthogonal.
        "k": put(torch.randn(*steps, heads.keys, heads.key_size) + 0.5),
        "v": put(torch.randn(*steps, heads.values, heads.value_size)),
        "g": put(-case.decay * torch.rand(decays), wide=True),
        "beta": put(torch.randn(*steps, heads.values).sigmoid() * case.most_beta),
    }
    if case.gate_in_kernel:
        inputs["g"] = put(torch.randn(decays))
        inputs["A_log"] = put(torch.rand(heads.values) - 1, wide=True)
        inputs["dt_bias"] = put(torch.randn(heads.values * heads.key_size) - 2, wide=True)
    if case.state:
        sequences = case.rows * len(case.lengths)
        state = torch.randn(sequences, heads.values, heads.key_size, heads.value_size)
        inputs["initial_state"] = put(0.5 * state, wide=True)
    inputs = {name: relayout(tensor, case.inputs) for name, tensor in inputs.items()}
    if len(case.lengths) > 1:
        bounds = list(accumulate(case.lengths, initial=0))
        inputs["cu_seqlens"] = torch.tensor(bounds, device=variant.device)
    return inputs


def _check_rule(
    kernel: Function,
    baseline: Function | None,
    case: Case,
    inputs: dict[str, Tensor],
    *,
    with_state: bool = True,
) -> Report:
    axes = dict.fromkeys(("q", "k", "v", "output"), "bth.") | {
        "g": "bth."[: inputs["g"].ndim],
        "beta": "bth",
        "initial_state": "bh..",
        "final_state": "bh..",
        "A_log": "h",
        "dt_bias": "c",
    }
    outputs, reference = _OUTPUTS[: 1 + with_state], references.delta_rule
    return check_parity(
        kernel,
        reference if with_state else lambda **given: reference(**given)[0],
        inputs,
        baseline=baseline,
        axes=present(axes, inputs, outputs),
        outputs=outputs,
        gradient_layouts=[case.gradients],
    )


def _gdn_cases(variant: Variant) -> ParityCases:
    """fla's `chunk_gated_delta_rule`, and the PyTorch path of transformers."""
    shared: ParityCases = {
        name: partial(_check_gdn, case)
        for name, case in _CASES.items()
        if variant.backend == "fla" or len(case.lengths) == 1  # the PyTorch path cannot pack
    }
    # OLMo hybrid lets a step flip the state along its key.
    flipping = {"negative-eigenvalues": partial(_check_gdn, Case((70,), most_beta=2.0))}
    return {**shared, **flipping, "packed-as-in-training": _check_packed_gdn}


def _check_gdn(case: Case, variant: Variant) -> Report:
    kernel = backends.gdn(variant.backend, variant.device)
    return _check_rule(kernel, chunked_delta_rule, case, _draw(case, variant))


def _packed(packed_rule: Function, variant: Variant) -> Function:
    rule = packed_rule(variant.backend, variant.device)

    def kernel(cu_seqlens: Tensor, **given: Tensor) -> Tensor:
        return rule(Packing.of(cu_seqlens.diff().tolist(), variant.device), *given.values())

    return kernel


def _check_packed_gdn(variant: Variant) -> Report:
    case = Case((1, 70) if variant.device == "cpu" else (3, 130, 1, 64, 20))
    inputs = _draw(case, variant)
    kernel = _packed(backends.packed_gdn, variant)
    return _check_rule(kernel, chunked_delta_rule, case, inputs, with_state=False)


def _gdn_repeat(variant: Variant) -> RepeatCases:
    """Packed rows are compiled apart, and a race needs a full GPU to show."""

    def one_length(variant: Variant) -> Workload:
        inputs = _draw(_repeated_case(variant), variant)
        return Workload(backends.gdn(variant.backend, variant.device), inputs, _OUTPUTS)

    def packed(variant: Variant) -> Workload:
        return Workload(
            _packed(backends.packed_gdn, variant), _draw(Case((2000, 3, 1400)), variant)
        )

    is_compiled = (variant.device, variant.backend) == ("cuda", "fla")
    return {"past-boundary": one_length} | ({"packed": packed} if is_compiled else {})


GDN_GATE = Gate(
    "gdn", each_backend, _gdn_cases, _gdn_repeat, triton={"fla": LAUNCH_EVIDENCE["gdn"]}
)


def _kda_variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    # The chunked form calibrates fla's bounds, so it is checked whichever back ends are asked for.
    return [("torch", "fp64"), *each_backend(device, wanted)]


def _kda_cases(variant: Variant) -> ParityCases:
    """Our chunked form, in float64 too, and fla's `chunk_kda`."""
    cases = {"gate-in-kernel": Case((70,), gate_in_kernel=True)} | _CASES
    checks: ParityCases = {name: partial(_check_kda, case) for name, case in cases.items()}
    if variant.precision != "fp64":
        return {**checks, "packed-as-in-training": _check_packed_kda}
    four_chunks = partial(_check_kda, Case((32,), rows=2))
    return {"gradcheck": _gradcheck, "four-chunks": four_chunks, **checks}


def _kda_and_heads(variant: Variant) -> tuple[Function, Heads]:
    if variant.precision == "fp64":
        return partial(chunked_delta_rule, chunk_size=8), Heads(2, 4, 8, 8)
    heads = Heads.of_model(variant)
    if (variant.device, variant.backend) == ("cpu", "fla"):
        heads = Heads(1, 2, 32, 32)  # the interpreter pays for each block of channels
    return backends.kda(variant.backend, variant.device), heads


def _check_kda(case: Case, variant: Variant) -> Report:
    kernel, heads = _kda_and_heads(variant)
    baseline = chunked_delta_rule if variant.backend == "fla" else None
    return _check_rule(kernel, baseline, case, _draw(case, variant, heads, by_channel=True))


def _check_packed_kda(variant: Variant) -> Report:
    case = Case((1, 20) if variant.device == "cpu" else (3, 130, 1, 64))
    _, heads = _kda_and_heads(variant)
    baseline = chunked_delta_rule if variant.backend == "fla" else None
    inputs = _draw(case, variant, heads, by_channel=True)
    return _check_rule(
        _packed(backends.packed_kda, variant), baseline, case, inputs, with_state=False
    )


def _gradcheck(variant: Variant) -> Report:
    inputs = _draw(Case((16,), state=True), variant, Heads(1, 2, 4, 4), by_channel=True)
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


def _kda_workload(variant: Variant) -> Workload:
    kernel, heads = _kda_and_heads(variant)
    case = evolve(_repeated_case(variant), gate_in_kernel=True)
    if variant.backend == "torch":  # it holds a decay for each pair of tokens and each channel
        case = evolve(case, lengths=(65,))
    return Workload(kernel, _draw(case, variant, heads, by_channel=True), _OUTPUTS)


def _kda_repeat(variant: Variant) -> RepeatCases:
    def packed(variant: Variant) -> Workload:
        inputs = _draw(Case((1000, 3, 700)), variant, by_channel=True)
        return Workload(_packed(backends.packed_kda, variant), inputs)

    is_compiled = (variant.device, variant.backend) == ("cuda", "fla")
    return {"gate-in-kernel": _kda_workload} | ({"packed": packed} if is_compiled else {})


KDA_GATE = Gate(
    "kda",
    _kda_variants,
    parity=_kda_cases,
    repeat=_kda_repeat,
    triton={"fla": LAUNCH_EVIDENCE["kda"]},
    follows_plan=False,
)
