"""The gates on a whole small model, with PEFT's LoRA and the real training step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from attrs import evolve

from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant, each_backend
from harness.gates.engine.report import Report
from harness.gates.model import decoding, float64, formulas, graphs, portable, quantized, rows
from harness.gates.model.choices import holding, same_choices
from harness.gates.model.step import gradient_parity, loss_split, training_steps
from harness.kernels.portable import PORTABLE
from harness.training.graphs import uncapturable

T = TypeVar("T")
Case = Callable[[Variant], T]


def _also_all_linear(variant: Variant, cases: Mapping[str, Case[T]]) -> dict[str, Case[T]]:
    """Few targets may all lie far from a kernel, where a wrong backward is within the bounds."""
    if variant.bench.training.targets is None:
        return dict(cases)
    wide = {f"{name}-all-linear": partial(_on_all_linear, case) for name, case in cases.items()}
    return {**cases, **wide}


def _on_all_linear(case: Case[T], variant: Variant) -> T:
    training = evolve(variant.bench.training, targets=None)
    return case(evolve(variant, bench=evolve(variant.bench, training=training)))


def _gradient_cases(variant: Variant) -> ParityCases:
    cases: dict[str, Case[Report]]
    if variant.bench.family.is_bound:
        cases = {"against-transformers": gradient_parity}
        if variant.backend in ("torch", PORTABLE):
            cases["against-references"] = partial(gradient_parity, stepwise=True)
    else:
        cases = {"against-float64": float64.against_float64}
        if (variant.backend, variant.precision) == ("torch", "fp32"):
            cases["finite-differences"] = float64.finite_differences
    return _also_all_linear(variant, {name: holding(case) for name, case in cases.items()})


def _packing_cases(variant: Variant) -> ParityCases:
    exact = {"leak": rows.leak} | (
        {"causality": rows.causality} if variant.backend == PORTABLE else {}
    )
    return _also_all_linear(variant, {"packing": holding(rows.packing)}) | exact


def _choice_cases(variant: Variant) -> ParityCases:
    """With nothing held, and so in FP32 alone, where two scores next to never tie."""
    kernels = variant.bench.family.own_kernels("torch") if variant.precision == "fp32" else {}
    if "sparse_attention" not in kernels:
        return {"against-transformers": same_choices} if "routing" in kernels else {}
    # A token's blocks depend on its whole row, so packing and the caches can get them wrong.
    cached = {"cached-steps": decoding.cached_steps} if variant.bench.output_layer else {}
    return {"against-transformers": same_choices, "packing": rows.packing} | cached


def _recompute_cases(variant: Variant) -> ParityCases:
    """The fused layers join their backward only where there is no dropout."""
    joined = {"no-dropout": partial(rows.recomputing, dropout=0.0)}
    return {"recompute": rows.recomputing} | (joined if variant.backend == "fused" else {})


def _completion_cases(variant: Variant) -> ParityCases:
    cases = {"against-transformers": holding(rows.completion_loss)}
    return cases if variant.bench.output_layer else {}


def _decoding_cases(variant: Variant) -> ParityCases:
    return {"cached-steps": holding(decoding.cached_steps)} if variant.bench.output_layer else {}


def _scored_cases(variant: Variant) -> ParityCases:
    kinds = {"heads": False} | ({"output-layer": True} if variant.bench.output_layer else {})
    return {name: partial(rows.same_as_scored, generates=kind) for name, kind in kinds.items()}


def _quantized_cases(variant: Variant) -> ParityCases:
    scored = {"scoring": quantized.same_scoring} if variant.precision == "bf16" else {}
    return {"training": quantized.same_training} | scored if variant.bench.quantize else {}


def _has_graphs(variant: Variant) -> bool:
    """Where there can be none, `train` refuses. A frozen training may have moved there."""
    use = PORTABLE if variant.backend == PORTABLE else "fla"
    return variant.bench.training.graphs and not uncapturable(variant.bench.family, use)


def _graph_repeats(variant: Variant) -> RepeatCases:
    """A graph has the bits of the filled rows, so it is those that must repeat."""
    return {"filled-rows": partial(training_steps, filled=True)} if _has_graphs(variant) else {}


def _graph_cases(variant: Variant) -> ParityCases:
    if not _has_graphs(variant):
        return {}
    replays = partial(graphs.replays, generates=variant.bench.output_layer)
    cases: dict[str, Case[Report]] = {"filler-rows": graphs.filler_rows}
    if variant.device == "cuda":
        cases["replays"] = partial(replays, dropout=0.0)
    if variant.backend != PORTABLE:
        cases["replays-with-dropout"] = partial(replays, dropout=0.1)
        cases["replays-recomputed"] = partial(replays, dropout=0.0, recompute=True)
    return cases


def _fused(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return [("fused", "bf16")] if device == "cuda" and "fla" in wanted else []


def _with_graphs(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return each_backend(device, [PORTABLE]) if PORTABLE in wanted else _fused(device, wanted)


def _all(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return each_backend(device, wanted) + _fused(device, wanted)


def _those_that_train(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    """On a CPU only the PyTorch path trains, so of fla only the gradients go through the model."""
    return _all(device, ["torch"] if device == "cpu" and PORTABLE not in wanted else wanted)


# `bound_kernels` proves the launches, for whichever kernels the family has.
_model_gate = partial(Gate, variants=_those_that_train, triton={"fla": (), "fused": ()})
MODEL_GATES = (
    _model_gate("gradient-parity", variants=_all, parity=_gradient_cases),
    _model_gate("choices", parity=_choice_cases),
    _model_gate("padding", parity=lambda _: {"padding": holding(rows.padding)}),
    _model_gate("loss-split", parity=lambda _: {"loss-split": holding(loss_split)}),
    _model_gate("packing", parity=_packing_cases),
    _model_gate("recompute", parity=_recompute_cases),
    _model_gate("completion", parity=_completion_cases),
    _model_gate("decoding", parity=_decoding_cases),
    _model_gate("save-load", parity=lambda _: {"save-load": rows.save_and_load}),
    _model_gate(
        PORTABLE,
        variants=lambda _, wanted: [(PORTABLE, "fp32")] if PORTABLE in wanted else [],
        parity=lambda _: {"other-code-paths": portable.other_code_paths},
    ),
    _model_gate("quantized", parity=_quantized_cases),
    _model_gate("scored", variants=_fused, parity=_scored_cases),
    _model_gate(
        "graphs",
        variants=_with_graphs,
        parity=_graph_cases,
        repeat=_graph_repeats,
        compiles_ahead=False,
    ),
    _model_gate(
        "training",
        parity=lambda _: {
            "lora-layers": formulas.lora_layers,
            "two-steps": holding(formulas.two_steps),
        },
        repeat=partial(_also_all_linear, cases={"three-steps": training_steps}),
    ),
)
