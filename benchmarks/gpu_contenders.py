"""One training step on a GPU, as a user runs it today and as harness does. Each has a process."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from attrs import frozen
from blake3 import blake3

from harness.config import Runtime
from harness.data.rows import Row
from harness.gates.engine.workers import fresh_processes
from harness.identity.weights import tensor_bytes
from harness.kernels.binding import route_attention
from harness.kernels.launch import launches
from harness.kernels.launch.plan import read_plan
from harness.kernels.packages import qwen_module
from harness.models.determinism import set_determinism
from harness.models.families import family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES, tiny_config
from harness.models.heads import Heads
from harness.models.loading import Base
from harness.training.lora import add_lora
from harness.training.optimizer import Optimizer
from harness.training.step import precompile, train_step

MODELS = {
    "tiny": {},
    "9B, four layers": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    },
}
LENGTHS = {"full": (2048,) * 8, "uneven": (2048, 1790, 1540, 1275, 1030, 770, 505, 258)}
RANK, _CLASSES, _LR = 8, 11, 1e-4

Step = Callable[[], float]


@frozen
class Peer:
    """transformers, PEFT and fla as installed. Right-padded with no mask, which is its fastest."""

    autocast: bool = False
    needs_fla: bool = True

    def prepare(self) -> None:
        from triton.runtime.autotuner import Autotuner

        qwen_module()
        Autotuner.run = _noticed(Autotuner.run)

    def build(self, backbone: Any, rows: list[Row], _: ExitStack) -> tuple[Step, Any]:
        import peft

        head = torch.nn.Linear(backbone.config.hidden_size, _CLASSES).cuda()
        targets = family_of(backbone).lora_targets(backbone)
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets)
        model = peft.get_peft_model(backbone, config).train()
        trained = [x for x in (*model.parameters(), *head.parameters()) if x.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=_LR, weight_decay=0.0, fused=True)
        width = max(len(row.tokens) for row in rows)
        tokens = torch.tensor([[*row.tokens] + [0] * (width - len(row.tokens)) for row in rows])
        ends = torch.tensor([[len(row.tokens) - 1, row.labels["class"]] for row in rows])

        def step() -> float:
            last, labels = ends.cuda().T
            with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
                hidden = model(input_ids=tokens.cuda(), use_cache=False).last_hidden_state
            pooled = hidden[torch.arange(len(rows), device="cuda"), last]
            loss = torch.nn.functional.cross_entropy(head(pooled.float()), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if self.needs_fla and not _state.get("autotuned"):
                raise RuntimeError("the peer did not reach fla, so it would be too easy to beat")
            return loss.item()

        return step, trained


@frozen
class Ours:
    plan: Path | None = None
    autotuned: bool = False
    """Leave the launch configs to fla's autotuner, to compare with."""
    ahead: bool = True

    def prepare(self) -> None:
        set_determinism(Runtime(device="cuda"), seed=0)
        from triton.runtime.autotuner import Autotuner

        qwen_module()
        if self.autotuned:
            run = Autotuner.run
            launches._run_first_that_fits = lambda tuner, args, named, _: run(tuner, *args, **named)

    def build(self, backbone: Any, rows: list[Row], stack: ExitStack) -> tuple[Step, Any]:
        route_attention(backbone)
        heads = Heads.on(backbone, {"class": _CLASSES})
        model = add_lora(Base(backbone, "", {}), heads, rank=RANK, alpha=2 * RANK)
        optimizer = Optimizer(model, _LR)
        family = family_of(backbone)
        backends = family.backends("fla", "cuda", "bf16", delta="fused")
        stack.enter_context(launches.planned(read_plan(self.plan, "cuda")))
        if self.ahead and not self.autotuned:
            precompile(model, rows, backends, packed=True)
        usage = stack.enter_context(family.bind(backends, "cuda"))

        def step() -> float:
            loss = train_step(model, optimizer, [rows], packed=True).item()
            usage.require_ran(backward=True)
            return loss

        return step, [optimizer.weights]


Contender = Peer | Ours
_state: dict[str, Any] = {}


@contextmanager
def processes(
    contenders: Mapping[str, Contender], environment: Callable[[str], dict[str, str]]
) -> Iterator[dict[str, Any]]:
    """An executor for each, with its imports done. Submit the functions below to it."""
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(fresh_processes(1, str(seed), environment(name)))
            for seed, name in enumerate(contenders, start=1)
        }
        for task in [pools[name].submit(_prepare, each) for name, each in contenders.items()]:
            task.result()
        yield pools


def first_step(model: str, lengths: str) -> float:
    """Seconds from the loaded base to the end of its first step."""
    release()
    torch.manual_seed(0)
    qwen = qwen_module()
    config = qwen.Qwen3_5TextConfig(**tiny_config(QWEN_SHAPES["qwen3.5-9b"]) | MODELS[model])
    with torch.device("cuda"):
        backbone = qwen.Qwen3_5TextModel(config).requires_grad_(False)
    for parameter in backbone.parameters():
        parameter.data = parameter.data.bfloat16()
    return first_step_of(backbone, LENGTHS[lengths])


def first_step_of(backbone: Any, lengths: Sequence[int]) -> float:
    rows = [
        Row(torch.randint(1, backbone.config.vocab_size, (length,)).tolist(), {"class": index})
        for index, length in enumerate(lengths)
    ]
    start = time.perf_counter()
    stack = _state["stack"] = ExitStack()
    _state["step"], _state["trained"] = _state["contender"].build(backbone, rows, stack)
    _state["step"]()
    seconds = time.perf_counter() - start
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    return seconds


def seconds_a_step(steps: int) -> float:
    """The card's memory is shared: an untimed step takes it, and it is given back at the end."""
    _state["step"]()
    start = time.perf_counter()
    for _ in range(steps):
        _state["loss"] = _state["step"]()
    seconds = (time.perf_counter() - start) / steps
    torch.cuda.empty_cache()
    return seconds


def kernels_of_a_step() -> set[str]:
    """The names of the GPU's kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _state["step"]()
    torch.cuda.empty_cache()
    return {event.key for event in profile.key_averages()}


def outcome() -> dict[str, Any]:
    peak = torch.cuda.max_memory_allocated()
    weights = torch.cat([tensor.detach().flatten() for tensor in _state["trained"]])
    return {"peak": peak, "loss": _state["loss"], "bits": blake3(tensor_bytes(weights)).hexdigest()}


def release() -> None:
    _state.pop("stack", ExitStack()).close()
    _state.update(step=None, trained=None)
    gc.collect()
    torch.cuda.empty_cache()


def _prepare(contender: Contender) -> None:
    contender.prepare()
    for module in ("peft", "fla.ops.gated_delta_rule"):  # so that no first step pays for them
        import_module(module)
    _state["contender"] = contender


def _noticed(run: Callable[..., Any]) -> Callable[..., Any]:
    def noticed(*args: Any, **kwargs: Any) -> Any:
        _state["autotuned"] = True
        return run(*args, **kwargs)

    return noticed
