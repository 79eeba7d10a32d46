"""Unsloth's and Liger's LoRA step, each in a process of its own: both patch transformers."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

RANK, ALPHA, LR = 8, 16, 1e-4
WARM_UP_STEPS, TIMED_STEPS = 3, 10
_TARGETS = [
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")),
    *(f"in_proj_{name}" for name in ("qkv", "z", "a", "b")),
]

Step = Callable[[], float]
"""Trains, and gives the loss."""


@frozen
class Timing:
    seconds: list[float]
    peak_gib: float
    first_loss: float
    last_loss: float
    trained: int
    """Parameters. With the first loss, it shows that all had the same job."""


def warm_up(step: Step, trained: int) -> Callable[[], Timing]:
    """Gives the function that times further steps, by one clock for every contender."""
    first_loss, *_ = [step() for _ in range(WARM_UP_STEPS)]

    def measure() -> Timing:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(TIMED_STEPS):
            start = time.perf_counter()
            loss = step()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return Timing(seconds, torch.cuda.max_memory_allocated() / 2**30, first_loss, loss, trained)

    return measure


def _unsloth(base: Path, length: int) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        str(base), length, torch.bfloat16, load_in_4bit=False, load_in_16bit=True
    )
    return FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS, use_gradient_checkpointing=True
    )


def _liger(base: Path, _: int) -> Any:
    from liger_kernel.transformers import AutoLigerKernelForCausalLM
    from peft import LoraConfig, get_peft_model

    model = AutoLigerKernelForCausalLM.from_pretrained(base, dtype="bfloat16", device_map="cuda")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS)
    return get_peft_model(model, config)


PEERS = {"unsloth": _unsloth, "liger_kernel": _liger}
_ready: list[Callable[[], Timing]] = []


def prepare(peer: str, packages: Path, base: Path, rows: list[list[int]]) -> str:
    """Load the base and let the kernels be autotuned. Gives the peer's name and version."""
    from importlib.metadata import version

    sys.path.insert(0, str(packages))
    os.chdir(base.parent)  # Unsloth writes its compiled modules where it runs
    model = PEERS[peer](base, len(rows[0])).train()
    factors = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(factors, LR, weight_decay=0.0, fused=True)
    tokens = torch.tensor(rows, device="cuda")

    def step() -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    _ready.append(warm_up(step, sum(tensor.numel() for tensor in factors)))
    return f"{peer} {version(peer)}"


def measure() -> Timing:
    return _ready.pop()()
