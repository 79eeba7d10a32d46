"""A step of each family against the peer: `python -m benchmarks.gpu_families [PRESET ...]`.

Each model has its published widths and number of experts, four layers, and random weights.
"""

import argparse
import math
import re
import statistics
import sys
from collections.abc import Mapping
from typing import Any

import torch

from benchmarks import gpu_contenders as contenders
from benchmarks.delta_timing import print_header, print_row, ratio
from benchmarks.gpu_contenders import Ours, Peer
from harness.config import TINY_VOCABULARY
from harness.kernels.launch.plan import compile_configs
from harness.models.families import PRESETS
from harness.models.families.interface import preset_config

_HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {},
    "kimi-linear-48b-a3b": _HYBRID | {"mlp_layer_types": ["sparse"] * 4},
    "granite-4.0-h-tiny": _HYBRID,
    "nemotron-3-nano-30b-a3b": {"hybrid_override_pattern": "MEMEM*E", "num_hidden_layers": 7},
    "falcon-h1-3b": {"intermediate_size": 6144},
    "lfm2-1.2b": {"layer_types": ["conv"] * 3 + ["full_attention"], "intermediate_size": 12288},
    "gemma-2-2b": {"intermediate_size": 9216},
}
_ROWS, _STEPS, _ROUNDS = (2048,) * 4, 2, 5
_KNOWN = {
    "fla's GDN": "gated_delta_rule_bwd",
    "fla's KDA": "kda_bwd",
    "mamba-ssm": "chunk_scan",
    "causal-conv1d": "causal_conv1d",
    "PyTorch's conv": "conv_depthwise|convolve|conv2d",
    "grouped products": "GroupProblemShape|grouped",
    "fused attention": "flash|fmha|sdpa",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(MODELS))
    presets = parser.parse_args().presets
    entrants = {
        "peer": Peer(needs_fla=False),
        "autocast": Peer(autocast=True, needs_fla=False),
        "ours": Ours(),
    }
    print_header(
        *("preset", "ms: peer / with autocast / ours", "peer ÷ ours", "autocast ÷ ours"),
        *("peak GiB: peer / with autocast / ours", "the peer ran"),
    )
    with contenders.processes(entrants, lambda _: {}) as pools:
        for preset in presets:
            _race(pools, preset)


def _race(pools: Mapping[str, Any], preset: str) -> None:
    def in_turn(function: Any, *arguments: Any) -> dict[str, Any]:
        return {name: pool.submit(function, *arguments).result() for name, pool in pools.items()}

    in_turn(contenders.release)
    pools["peer"].submit(compile_candidates, preset).result()
    in_turn(first_step, preset)
    rounds = [in_turn(contenders.seconds_a_step, _STEPS) for _ in range(_ROUNDS)]
    times = {name: [taken[name] for taken in rounds] for name in pools}
    ends = in_turn(contenders.outcome)
    ran = " ".join(pools["peer"].submit(contenders.kernels_of_a_step).result())
    print_row(
        preset,
        " / ".join(f"{1000 * statistics.median(times[name]):.1f}" for name in pools),
        *(ratio(times, "peer", "ours"), ratio(times, "autocast", "ours")),
        " / ".join(f"{ends[name]['peak'] / 2**30:.1f}" for name in pools),
        ", ".join(name for name, pattern in _KNOWN.items() if re.search(pattern, ran)),
    )
    if not math.isfinite(ends["ours"]["loss"]):
        sys.exit(f"{preset}: our loss is not finite")


def first_step(preset: str) -> None:
    contenders.release()
    contenders.first_step_of(_backbone(preset), _ROWS)


def compile_candidates(preset: str) -> None:
    """Side by side. One at a time, fla's autotuner would take minutes to start."""
    compile_configs(lambda: first_step(preset))


def _backbone(preset: str) -> Any:
    from transformers import AutoModelForCausalLM

    small = {"num_hidden_layers": 4, "vocab_size": TINY_VOCABULARY}
    small |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = preset_config({**PRESETS[preset], **small, **MODELS[preset]})
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):  # at zero, few experts would be used
            weight.data.normal_(std=0.02)
    return model.base_model.requires_grad_(False)


if __name__ == "__main__":
    main()
