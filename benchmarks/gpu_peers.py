"""Unsloth's and Liger's LoRA step, each in a process of its own: both patch transformers."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from attrs import frozen

from benchmarks.gpu_jobs import Batch, Job

RANK, ALPHA, LR = 8, 16, 1e-4
_IGNORED = -100
_TARGETS = [
    *(f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")),
    *(f"in_proj_{name}" for name in ("qkv", "z", "a", "b")),
]

Step = Callable[[int], torch.Tensor]
"""Trains on the job's batch of this number, and gives the loss. It need not wait for the GPU."""


@frozen
class Timing:
    seconds: list[float]
    kernels: dict[str, tuple[float, int]]
    """The seconds and the launches in a step, by name."""
    peak_gib: float
    reserved_gib: float
    first_loss: float
    trained: int
    """Parameters. With the first loss, it shows that all had the same job."""


def warm_up(job: Job, step: Step, trained: int) -> Callable[[], Timing]:
    """Gives the function that times further steps, by one clock for every contender."""
    first_loss, *_ = [step(number).item() for number in range(job.warm_up_steps)]
    torch.cuda.empty_cache()

    def measure() -> Timing:
        step(0)  # it takes its memory back
        torch.cuda.reset_peak_memory_stats()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(job.timed_steps + 1)]
        marks[0].record()
        for number, mark in enumerate(marks[1:]):
            step(number)
            mark.record()
        torch.cuda.synchronize()
        seconds = [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
        # A graph's activations count as free between its replays, though its pool keeps them.
        peak = torch.cuda.max_memory_reserved if job.is_uneven else torch.cuda.max_memory_allocated
        gib = peak() / 2**30
        reserved = torch.cuda.max_memory_reserved() / 2**30
        return Timing(seconds, _profile(job, step), gib, reserved, first_loss, trained)

    return measure


def _profile(job: Job, step: Step) -> dict[str, tuple[float, int]]:
    steps = job.timed_steps if job.is_uneven else 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for number in range(steps):
            step(number)
        torch.cuda.synchronize()
    seconds, launches = defaultdict[str, float](float), Counter[str]()
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            seconds[event.name()] += event.duration_ns() / 1e9
            launches[event.name()] += 1
    return {name: (seconds[name] / steps, launches[name] // steps) for name in seconds}


def _unsloth(base: Path, job: Job) -> Any:
    """Short rows fit without gradient checkpointing, and are faster so."""
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        str(base), job.longest, torch.bfloat16, load_in_4bit=False, load_in_16bit=True,
        use_gradient_checkpointing=not job.is_uneven,
    )  # fmt: skip
    model = FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS,
        use_gradient_checkpointing=not job.is_uneven,
    )  # fmt: skip
    if job.is_uneven:
        _turn_packing_on(model)
    return model


def unsloth_in_4_bits(base: Path, job: Job) -> Any:
    """With its defaults: double quantisation, and its own gradient checkpointing."""
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(str(base), job.longest, torch.bfloat16)
    if not any(weight.dtype == torch.uint8 for weight in model.parameters()):
        raise RuntimeError("Unsloth did not quantise the base")
    return FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS
    )


def _turn_packing_on(model: Any) -> None:
    """As Unsloth's trainer does it. Its own probe checks that no state leaks between the rows."""
    from unsloth.utils import hf_packed_attention, packing

    if not packing.patch_hybrid_linear_attention_varlen(model):
        raise RuntimeError("Unsloth refuses to pack this model's rows")
    packing.mark_allow_overlength(model)
    hf_packed_attention.enable_hf_packed_attention()


def _liger(base: Path, _: Job) -> Any:
    from liger_kernel.transformers import AutoLigerKernelForCausalLM
    from peft import LoraConfig, get_peft_model

    model = AutoLigerKernelForCausalLM.from_pretrained(base, dtype="bfloat16", device_map="cuda")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=_TARGETS)
    return get_peft_model(model, config)


def _inputs(batch: Batch, job: Job) -> dict[str, torch.Tensor]:
    if not job.is_uneven:
        tokens = torch.tensor(batch, device="cuda")
        return {"input_ids": tokens, "labels": tokens}
    tokens = torch.tensor([[token for row in batch for token in row]], device="cuda")
    positions = torch.cat([torch.arange(len(row)) for row in batch])[None].cuda()
    return {
        "input_ids": tokens,
        "labels": tokens.masked_fill(positions == 0, _IGNORED),
        "position_ids": positions,
        "packed_seq_lengths": torch.tensor([*map(len, batch)], dtype=torch.int32, device="cuda"),
    }


@contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """The autotuner times the same configs, but does not take minutes to compile them in turn."""
    from triton import AsyncCompileMode
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def prune_and_compile(tuner: Any, given: dict[str, Any]) -> list[Any]:
        configs = prune(tuner, given)
        with ThreadPoolExecutor(os.cpu_count()) as pool, AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                settings = given | config.all_kwargs() | {"warmup": True}
                tuner.fn.run(*tuner.nargs.values(), **settings)
        return configs

    with patch.object(Autotuner, "prune_configs", prune_and_compile):
        yield


PEERS = {"unsloth": _unsloth, "liger_kernel": _liger}
_ready: list[Callable[[], Timing]] = []


def prepare(peer: str, packages: Path, base: Path, job: Job) -> str:
    """Load the base and let the kernels be autotuned. Gives the peer's name and version."""
    sys.path.insert(0, str(packages))
    os.chdir(base)  # Unsloth writes its compiled modules where it runs
    import_module(peer)  # before Triton, which Unsloth sets up
    with compiling_side_by_side():
        _ready.append(warm_up(job, *peer_step(PEERS[peer](base, job).train(), job)))
    return f"{peer} {version(peer)}"


def peer_step(model: Any, job: Job) -> tuple[Step, int]:
    factors = [tensor for tensor in model.parameters() if tensor.requires_grad]
    optimizer = torch.optim.AdamW(factors, LR, weight_decay=0.0, fused=True)
    batches = [_inputs(batch, job) for batch in job.batches()]

    def step(number: int) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batches[number], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, sum(tensor.numel() for tensor in factors)


def measure() -> Timing:
    return _ready.pop()()
