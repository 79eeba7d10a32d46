"""What `harness check --model` says of a model: which parts are bound, gated or refused."""

from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import kernels_to_gate
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model.setup import tiny_base
from harness.identity.base import read_config
from harness.kernels.experts import is_experts
from harness.receipts.results import GateResults


@frozen
class Part:
    name: str
    status: str
    detail: str


@frozen
class Coverage:
    family: str
    parts: list[Part]


def cover(
    bench: Bench, results: GateResults, model: Path, refusal: str | None, *, whole: bool
) -> Coverage:
    """`whole` says that each gate that ran did so with all of its cases."""
    passed = "gated" if whole else "partly gated"
    parts = [*_kernels(bench, results, passed)]
    if refusal:
        return Coverage(bench.family.name, [*parts, Part("the whole model", "refused", refusal)])
    parts += [_whole(results, passed), *_layers(bench)]
    if "vision_config" in read_config(model):
        parts.append(Part("vision tower", "refused", "only the text model is loaded"))
    return Coverage(bench.family.name, parts)


def _kernels(bench: Bench, results: GateResults, passed: str) -> Iterator[Part]:
    if not bench.family.is_bound:
        yield Part("its kernels", "not bound", "transformers' own PyTorch code, unpacked")
    for kernel in kernels_to_gate(bench, "fla"):
        ran = {
            title: ok for title, ok in results.statuses.items() if title.startswith(f"{kernel}/")
        }
        backends = results.backends.get(kernel, {})
        detail = "; ".join(f"{name} in {' and '.join(each)}" for name, each in backends.items())
        if not ran and kernel not in kernels_to_gate(bench, "torch"):
            detail = "it is written in Triton, and runs only with kernels.use: fla"
        yield Part(kernel, f"bound, {_verdict(set(ran.values()), passed)}", detail)


def _whole(results: GateResults, passed: str) -> Part:
    ran = {k: ok for k, ok in results.statuses.items() if k.partition("/")[0] not in KERNEL_GATES}
    names = dict.fromkeys(title.partition("/")[0] for title in ran)
    return Part("the whole model", _verdict(set(ran.values()), passed), ", ".join(names))


def _verdict(statuses: set[str], passed: str) -> str:
    if "fail" in statuses:
        return "FAILED"
    return passed if "pass" in statuses and "not run" not in statuses else "not gated"


def _layers(bench: Bench) -> Iterator[Part]:
    family, backbone = bench.family, tiny_base(Variant(bench, "torch", "bf16")).backbone
    yield Part("LoRA", "by default", ", ".join(family.lora_targets(backbone)))
    if any(map(is_experts, backbone.modules())):
        if "experts" in family.own_kernels("torch"):
            yield Part("LoRA on experts", "on request", "add `experts` to train.targets")
        elif family.is_bound:
            yield Part("experts", "not bound", "transformers' own code, gated in the whole model")
    for name, reason in family.not_adapted.items():
        if any(path.endswith(f".{name}") for path, _ in backbone.named_modules()):
            yield Part(f"LoRA on {name}", "refused", reason)
