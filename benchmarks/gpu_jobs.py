"""The jobs on which harness meets Unsloth and Liger: Qwen3.5's real shapes, with random weights."""

import argparse
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

VOCABULARY = 248_320
_SIZES = {
    "qwen3.5-9b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32},
    "qwen3.5-0.8b": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "tie_word_embeddings": True,
    },
}

Batch = list[list[int]]


@frozen
class Job:
    """The loss is on every token but a row's first, which is the most that it can cost."""

    preset: str
    rows: int
    shortest: int
    longest: int
    timed_steps: int
    warm_up_steps: int

    @property
    def is_uneven(self) -> bool:
        return self.shortest < self.longest

    def batches(self) -> list[Batch]:
        draw = random.Random(0)

        def row() -> list[int]:
            return draw.choices(range(VOCABULARY), k=draw.randint(self.shortest, self.longest))

        return [[row() for _ in range(self.rows)] for _ in range(self.timed_steps)]


JOBS = {
    "long": Job("qwen3.5-9b", 8, 2048, 2048, timed_steps=10, warm_up_steps=3),
    # Warmed on every batch, so that no contender compiles or captures while it is timed.
    "short": Job("qwen3.5-0.8b", 32, 32, 512, timed_steps=20, warm_up_steps=20),
}


def settings_of(preset: str) -> dict[str, Any]:
    """What the whole model's config has in place of the tiny one's."""
    sizes = _SIZES[preset]
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * (sizes["num_hidden_layers"] // 4)
    return sizes | {"vocab_size": VOCABULARY, "layer_types": kinds}


def draw_base(preset: str) -> Any:
    # Not at the top: the peers' processes must import their own packages first.
    from harness.kernels.packages import hide_fla, qwen_module
    from harness.models.families.qwen3_5 import QWEN_SHAPES, tiny_config

    hide_fla()
    qwen = qwen_module()
    config = qwen.Qwen3_5TextConfig(**tiny_config(QWEN_SHAPES[preset], settings_of(preset)))
    torch.manual_seed(0)
    with torch.device("cuda"):
        return qwen.Qwen3_5ForCausalLM._from_config(config, dtype=torch.bfloat16)


def save_base(preset: str, folder: Path) -> None:
    """With a tokenizer whose words are the numbers of their tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    draw_base(preset).save_pretrained(folder, max_shard_size="5GB")
    special = {f"{kind}_token": f"<{kind}>" for kind in ("pad", "eos", "unk")}
    words = [*special.values(), *map(str, range(len(special), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


@contextmanager
def held_to(gib: float | None) -> Iterator[None]:
    """This process takes all of the GPU but this much, in which the others' contexts must fit."""
    spare = torch.cuda.mem_get_info()[0] - int(gib * 2**30) if gib else 0
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    print(f"{torch.cuda.get_device_name()}: {torch.cuda.mem_get_info()[0] / 2**30:.2f} GiB free")
    yield
    del ballast
    torch.cuda.empty_cache()


def add_small_card_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, help="the 9B shapes, which are written here if absent")
    parser.add_argument("--gib", type=float, default=12, help="to hold the GPU to; 0 for all of it")


def require_base(folder: Path) -> Path:
    from harness.gates.engine.workers import fresh_processes

    if not folder.exists():
        with fresh_processes(1, "0") as writer:
            writer.submit(save_base, "qwen3.5-9b", folder).result()
    return folder.resolve()
