"""A whole adapted model beside PEFT and a merge: `python -m benchmarks.delta_model cpu|cuda`."""

import sys
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn
from transformers import AutoModel, LlamaConfig

from benchmarks.delta_timing import contenders, prepare, print_header, print_row, race, ratio

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WIDTH = {"cuda": 4096, "cpu": 256}
BATCHES = {"cuda": [(8, 512), (1, 16)], "cpu": [(4, 64)]}
VOCABULARY = 2048


def random_llama(device: str) -> nn.Module:
    """Four layers; on a GPU, with the widths of a 9B model."""
    width = WIDTH[device]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=4,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
    )
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def hidden(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).last_hidden_state


@torch.no_grad()
def main(device: str) -> None:
    prepare(device)
    models = contenders(random_llama(device), TARGETS)
    reference = models.pop("float64")
    print_header("rows × tokens", "arithmetic", "ms", "÷ bare", "relative error against float64")
    for shape in BATCHES[device]:
        tokens = torch.randint(VOCABULARY, shape, device=device)
        exact = hidden(reference, tokens)
        times = race({name: partial(hidden, m, tokens) for name, m in models.items()}, device)
        for name, model in models.items():
            error = (hidden(model, tokens) - exact).norm() / exact.norm()
            millis, against_bare = f"{median(times[name]) * 1e3:.2f}", ratio(times, name, "bare")
            print_row(" × ".join(map(str, shape)), name, millis, against_bare, f"{error:.2e}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
