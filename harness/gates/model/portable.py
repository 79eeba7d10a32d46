"""The `portable` gate: training, scoring and decoding give the same bits on other code paths."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext

import torch
from attrs import evolve
from torch import Tensor

from harness.data.rows import Row
from harness.errors import NotRun
from harness.gates.engine.execution import Workload
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.report import Report
from harness.gates.engine.workers import fresh_processes, other_hash_seeds
from harness.gates.model import setup
from harness.gates.repeat import Observation, compare_bits, emptiness, observe
from harness.identity.runtime import describe_cpu
from harness.kernels.hiding import import_transformers
from harness.kernels.ops.delta import Factors, composed
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.mode import is_portable, portable_arithmetic
from harness.models import stepping
from harness.models.determinism import set_determinism
from harness.models.heads import ModelWithHead
from harness.training.lora import trainable, without_dropout
from harness.training.step import train_step

_OLDEST = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
}
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_CBWR": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
_LR = 1e-3
_STEPS = {"fp32": ((9, 40), (35, 3)), "bf16": ((7, 12),)}
"""The lengths of each step's rows, by precision. Scoring is in BF16, whatever trains.

The first step is packed and has dropout, and a second is padded and has none.
"""


def other_code_paths(variant: Variant) -> Report:
    """The children run on the CPU, so on a GPU it is compared with its host."""
    threads, has_avx2 = variant.bench.runtime.threads, "avx2" in describe_cpu()["instructions"]
    children: Mapping[str, tuple[dict[str, str], int]] = {
        "the CPU without vector instructions": (_OLDEST, 1 if threads > 1 else 2),
        f"the CPU on {threads + 1} threads": (_AVX2 if has_avx2 else {}, threads + 1),
    }
    with ExitStack() as pools:
        tasks = {}
        for name, (environment, count) in children.items():
            pool = pools.enter_context(fresh_processes(1, other_hash_seeds()[0], environment))
            runtime = evolve(variant.bench.runtime, device="cpu", threads=count)
            tasks[name] = pool.submit(_observe_both, evolve(variant.bench, runtime=runtime))
        portable, ordinary = _observe_both(variant.bench)
        others = {name: task.result() for name, task in tasks.items()}
    figures, telling = list(emptiness(portable)), 0
    for name, (their_portable, their_ordinary) in others.items():
        figures += compare_bits(portable, their_portable, name)
        telling += bool(Report(compare_bits(ordinary, their_ordinary, name)).failures)
    if not (telling or Report(figures).failures):
        raise NotRun(
            "the ordinary arithmetic gave the same bits under every code path that this machine "
            "has, so the gate cannot tell"
        )
    return Report(figures, {"controls_that_differed": telling})


def _observe_both(bench: Bench) -> tuple[Observation, Observation]:
    """In portable arithmetic, and in the ordinary one as the control."""
    import_transformers()
    set_determinism(bench.runtime, bench.seed)

    def observed(backend: str, *precisions: str) -> Observation:
        def train() -> dict[str, Tensor]:
            runs = (_train(Variant(bench, backend, precision)) for precision in precisions)
            trained = {name: tensor for run in runs for name, tensor in run.items()}
            return trained | _delta_layer(bench)

        # From the loading on, for the rotary tables and the first weights are a part of it.
        with portable_arithmetic(enabled=backend == PORTABLE):
            return observe(Workload(train, {}, backward=False))

    return observed(PORTABLE, *_STEPS), observed("torch", "fp32")


def _train(variant: Variant) -> dict[str, Tensor]:
    base = setup.tiny_base(variant, head=True) if variant.bench.output_layer else None
    # A GPU's ordinary dropout has another generator, which alone would make the control differ.
    model = setup.adapted_model(variant, dropout=0.1 if is_portable() else 0.0, base=base)
    optimizer, losses = setup.make_optimizer(variant, model, _LR), []
    with setup.bound_kernels(variant):
        for index, lengths in enumerate(_STEPS[variant.precision]):
            rows = setup.draw_rows(*lengths)
            rows = [Row(row.tokens, {}, start=1) for row in rows] if base else rows
            # The LoRA layer has another backward where there is no dropout.
            with without_dropout(model) if index else nullcontext():
                losses.append(train_step(model, optimizer, [rows], packed=not index))
        decoded = _decode(model) if base and variant.precision == "bf16" else {}
    tensors = {"losses": torch.stack(losses), **trainable(model), **decoded}
    return {f"{name} in {variant.precision}": tensor for name, tensor in tensors.items()}


@torch.no_grad()
def _decode(model: ModelWithHead) -> dict[str, Tensor]:
    first, cache = stepping.prefill(model, [row.tokens for row in setup.draw_rows(5, 2)])
    second = stepping.step(model, cache, first.argmax(1))
    return {"logits of two decoded tokens": torch.cat([first, second])}


def _delta_layer(bench: Bench) -> dict[str, Tensor]:
    """Scoring has this in place of the LoRA layer that trains."""
    shapes = (5, 96), (80, 96), (8, 96), (80, 8)
    x, weight, a, b = (torch.randn(shape).to(bench.runtime.device) for shape in shapes)
    out = composed(x.bfloat16(), weight.bfloat16(), Factors(a, b, 1.5), None, x.new_empty(5, 80))
    return {"the delta layer's sum": out}
