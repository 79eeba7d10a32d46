"""Greedy decoding against `generate` on an unmerged PEFT model, with random weights.

Run `python -m benchmarks.decoding cpu|cuda [MODEL...]`. Each side has a process of its own, so that
PEFT pays nothing for our determinism settings, and the two take turns.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3_5TextConfig

from benchmarks.delta_timing import print_header, print_row, ratio
from harness import install_adapter
from harness.config import Runtime
from harness.evaluation.config import Evaluate
from harness.evaluation.decoding import decode
from harness.evaluation.scorers.interface import Adapted
from harness.gates.engine.workers import fresh_processes
from harness.kernels.binding import route_attention
from harness.models.determinism import set_determinism
from harness.models.families import family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES, tiny_config

PROMPT, NEW_TOKENS, ROUNDS, RANK = 100, 128, 3, 8
BATCHES = {"cpu": (1, 8), "cuda": (1, 32)}
OURS = {
    "cpu": {"torch": {}},
    "cuda": {"graphs": {"delta": "fused", "graphs": True}, "no graphs": {"delta": "fused"}},
}
_state: dict[str, Any] = {}


def qwen(preset: str, width: int, feed_forward: int, layers: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": feed_forward, "vocab_size": 248_320}
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
    depth = {"num_hidden_layers": layers, "layer_types": kinds, "use_cache": True}
    return Qwen3_5TextConfig(**tiny_config(QWEN_SHAPES[preset], sizes | depth))


MODELS: dict[str, Callable[[], Any]] = {
    "SmolLM2-135M": lambda: LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "Qwen3.5-0.8B": lambda: qwen("qwen3.5-0.8b", 1024, 3584, 24),
    "Qwen3.5-9B": lambda: qwen("qwen3.5-9b", 4096, 12288, 32),
}


def draw_base(name: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(MODELS[name](), dtype=torch.bfloat16).eval()


def load_peft(name: str, device: str, adapter: str) -> None:
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(Runtime().threads)
    config = LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    _state["model"] = model = get_peft_model(draw_base(name, device), config).eval()
    for key, tensor in model.named_parameters():
        if "lora_B" in key:
            tensor.data.normal_(std=0.02)
    model.save_pretrained(adapter)


def load_ours(name: str, device: str, adapter: str) -> None:
    set_determinism(Runtime(device=device), seed=0)
    _state["model"] = model = draw_base(name, device)
    _state["installed"] = install_adapter(model, adapter, fp32_outputs=["lm_head"])
    route_attention(model)


def draw_prompts(rows: int) -> torch.Tensor:
    return torch.randint(3, 40_000, (rows, PROMPT), generator=torch.Generator().manual_seed(0))


def time_peft(rows: int, device: str) -> float:
    start, tokens = time.perf_counter(), draw_prompts(rows).to(device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    written = _state["model"].generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return seconds_since(start, written[:, PROMPT:].tolist())


def time_ours(rows: int, device: str, settings: dict[str, Any]) -> float:
    """With the capture of its graphs, which each batch pays for."""
    start, model = time.perf_counter(), _state["model"]
    adapted, family = (
        Adapted(model, _state["installed"], Evaluate(**settings), device),
        family_of(model),
    )
    with family.bind(
        family.backends("fla" if device == "cuda" else "torch", device, "bf16"), device
    ):
        written = decode(adapted, draw_prompts(rows).tolist(), stops=(), max_new_tokens=NEW_TOKENS)
    return seconds_since(start, written)


def seconds_since(start: float, written: list[list[int]]) -> float:
    if {len(tokens) for tokens in written} != {NEW_TOKENS}:
        raise RuntimeError("a row stopped early, so the times would not compare")
    return time.perf_counter() - start


def race(name: str, device: str) -> None:
    with (
        tempfile.TemporaryDirectory() as adapter,
        fresh_processes(1, "0") as peer,
        fresh_processes(1, "0") as ours,
    ):
        peer.submit(load_peft, name, device, adapter).result()
        ours.submit(load_ours, name, device, adapter).result()
        for rows in BATCHES[device]:
            turns = {"PEFT": (peer, time_peft, rows, device)}
            turns |= {
                way: (ours, time_ours, rows, device, how) for way, how in OURS[device].items()
            }
            rounds = [
                {way: pool.submit(*call).result() for way, (pool, *call) in turns.items()}
                for _ in range(1 + ROUNDS)
            ]
            times = {way: [taken[way] for taken in rounds[1:]] for way in turns}
            seconds = " / ".join(f"{median(taken):.2f}" for taken in times.values())
            print_row(name, rows, seconds, *(ratio(times, "PEFT", way) for way in OURS[device]))


def main(device: str = "cpu", *names: str) -> None:
    ways = list(OURS[device])
    print(f"{NEW_TOKENS} tokens after {PROMPT}, torch {torch.__version__}, {ROUNDS} rounds")
    print_header("shapes", "rows", f"s: PEFT / {' / '.join(ways)}", *(f"PEFT ÷ {w}" for w in ways))
    for name in names or list(MODELS)[: 1 if device == "cpu" else None]:
        race(name, device)


if __name__ == "__main__":
    # By its name, or each call to a worker would bring its own copy of `_state`.
    import_module("benchmarks.decoding").main(*sys.argv[1:])
