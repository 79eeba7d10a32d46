"""A few steps at Qwen3.5-9B's real shapes, with random weights, in an 80 GB card's memory.

The loss is on every token but the first of 8 rows of 2048, which is the most that the vocabulary
can cost. Without gradient checkpointing the same step is expected not to fit.
"""

import gc
import time

import torch

from harness.config import Runtime, Train
from harness.data.batches import Row
from harness.kernels.binding import bind_kernels, model_backends, route_attention
from harness.kernels.qwen import qwen_module
from harness.models.classifier import Classifier
from harness.models.determinism import set_determinism
from harness.models.loading import Base
from harness.models.tiny import PRESETS, tiny_config
from harness.training.ahead import compile_ahead
from harness.training.loop import train_lora
from harness.training.lora import add_lora
from harness.training.recompute import recompute_layers

SHAPES = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 248_320,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
}
TRAIN = Train(steps=4, batch=8, micro_batch=8, lr=1e-4, precision="bf16", checkpoint_every=1)
CARD_BYTES, LENGTH = 78 << 30, 2048


def build() -> Classifier:
    qwen = qwen_module()
    config = qwen.Qwen3_5TextConfig(**tiny_config(PRESETS["qwen3.5-9b"], SHAPES))
    with torch.device("cuda"):
        model = qwen.Qwen3_5ForCausalLM._from_config(config, dtype=torch.bfloat16)
    route_attention(model)
    print(f"{sum(tensor.numel() for tensor in model.parameters()):,} parameters")
    base = Base(model.requires_grad_(False), "model.", {})
    return add_lora(base, None, rank=TRAIN.rank, alpha=TRAIN.alpha)


def train(model: Classifier, rows: list[Row], backends: dict[str, str]) -> str:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    ends: list[float] = []
    try:
        with bind_kernels(backends, "cuda") as usage:
            steps = train_lora(model, rows, TRAIN, save=lambda _: ends.append(time.perf_counter()))
    except torch.OutOfMemoryError:
        return f"does not fit in {CARD_BYTES >> 30} GiB"
    usage.require_ran(backward=True)
    return (
        f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, "
        f"{(ends[-1] - ends[0]) / (len(ends) - 1):.2f} s a step, "
        f"losses {', '.join(f'{step.loss:.3f}' for step in steps)}"
    )


def main() -> None:
    set_determinism(Runtime(device="cuda"), TRAIN.seed)
    card = torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_BYTES / card.total_memory))
    print(card.name)
    model, backends = build(), model_backends("fla", "cuda", "bf16", delta="fused")
    tokens = torch.randint(SHAPES["vocab_size"], (TRAIN.batch, LENGTH)).tolist()
    rows = [Row(row, {}, start=1) for row in tokens]
    compile_ahead(model, rows[:1], backends, packed=True)
    print("without gradient checkpointing:", train(model, rows, backends))
    recompute_layers(model)
    print("with gradient checkpointing:", train(model, rows, backends))


if __name__ == "__main__":
    main()
