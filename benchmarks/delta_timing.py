"""What the two benchmarks of adapted-native arithmetic share: contenders, and a fair clock."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import harness

RANK = 32
ROUNDS = 9

Work = Callable[[], object]


def contenders(base: nn.Module, targets: list[str]) -> dict[str, Any]:
    """The bare base, ours, real PEFT unmerged and merged, and PEFT in float64."""
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets)
    peft = get_peft_model(copy.deepcopy(base), config).eval().requires_grad_(False)
    for name, tensor in peft.named_parameters():
        if "lora_B" in name:
            tensor.normal_(std=0.02)
    ours = copy.deepcopy(base)
    with tempfile.TemporaryDirectory() as folder:
        peft.save_pretrained(folder)
        harness.install_adapter(ours, folder)
    return {
        "bare": base,
        "ours": ours,
        "peft": peft.base_model.model,
        "merged": copy.deepcopy(peft).merge_and_unload(),
        "float64": copy.deepcopy(peft).double().base_model.model,
    }


def as_graph(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def race(works: Mapping[str, Work], device: str) -> dict[str, list[float]]:
    """Seconds in each round. The contenders take turns, so that drift falls on all alike."""

    def seconds(work: Work) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(ROUNDS + 1)]
    return {name: [taken[name] for taken in rounds[1:]] for name in works}


def ratio(times: Mapping[str, list[float]], first: str, second: str) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [one / other for one, other in zip(times[first], times[second], strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def prepare(device: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name() if device == "cuda" else "one CPU thread"
    print(f"{name}, torch {torch.__version__}, rank {RANK}, {ROUNDS} rounds")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
