"""One delta layer beside PEFT and a merge: `python -m benchmarks.delta_layer cpu|cuda`."""

import sys
from collections import OrderedDict
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from benchmarks.delta_timing import (
    as_graph,
    contenders,
    prepare,
    print_header,
    print_row,
    race,
    ratio,
)

# (inputs, outputs). On a GPU, every shape of linear layer in Qwen3.5-9B.
SHAPES = {
    "cuda": [(4096, 4096), (4096, 12288), (12288, 4096), (4096, 8192), (4096, 1024), (4096, 32)],
    "cpu": [(1024, 1024)],
}
TOKENS = {"cuda": [4096, 256, 16, 1], "cpu": [256, 16, 1]}
TIMED = ("bare", "ours", "peft", "merged")


def call_each(layer: nn.Module, inputs: list[Tensor]) -> None:
    for x in inputs:
        layer(x)


def measure(layers: dict[str, nn.Module], width: int, tokens: int, device: str) -> list[str]:
    # Several inputs in turn, so that a large one is not served from the cache.
    count = 16 if device == "cuda" else 2
    inputs = [torch.randn(tokens, width, device=device).bfloat16() for _ in range(count)]
    exact = layers["float64"](inputs[0].double()).bfloat16()
    right = [f"{(layers[name](inputs[0]) == exact).double().mean():.2%}" for name in TIMED[1:]]
    works = {name: partial(call_each, layers[name], inputs) for name in TIMED}
    eager = race(works, device)
    times = race({n: as_graph(w) for n, w in works.items()}, device) if device == "cuda" else eager
    micros = " / ".join(f"{median(times[name]) / count * 1e6:.0f}" for name in TIMED)
    ratios = [ratio(times, "ours", "bare"), ratio(times, "peft", "ours")]
    return [micros, *ratios, ratio(eager, "peft", "ours"), " / ".join(right)]


@torch.no_grad()
def main(device: str) -> None:
    prepare(device)
    print_header(
        "tokens × in × out",
        "µs: bare / ours / PEFT / merged",
        "ours ÷ bare",
        "PEFT ÷ ours",
        "PEFT ÷ ours, eager",
        "correctly rounded: ours / PEFT / merged",
    )
    for inputs, outputs in SHAPES[device]:
        linear = nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)
        linear.weight.normal_(std=0.02)
        models = contenders(nn.Sequential(OrderedDict(layer=linear)), ["layer"])
        layers = {name: model.layer for name, model in models.items()}
        for tokens in TOKENS[device]:
            print_row(f"{tokens} × {inputs} × {outputs}", *measure(layers, inputs, tokens, device))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
