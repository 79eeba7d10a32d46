"""The gates on decoding and on NF4, for a base that no pipeline has gated."""

import tempfile
from pathlib import Path

import torch

from harness.config import Runtime
from harness.errors import GateFailed
from harness.gates.engine.gate import Bench, Variant
from harness.gates.kernels import nf4
from harness.gates.model.choices import holding
from harness.gates.model.decoding import cached_steps
from harness.kernels.nf4 import BACKEND
from harness.models.families import family_of
from harness.models.loading import read_text_config


def gate_nf4(device: str) -> None:
    runtime = Runtime(device="cuda" if torch.device(device).type == "cuda" else "cpu")
    variant = Variant(Bench(runtime), BACKEND["nf4"], "bf16")
    with torch.random.fork_rng(()), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for case in nf4.GATE.parity(variant).values():
            case(variant)  # each raises unless it passes


def gate_decoding(base: Path, *, generic: bool = False) -> None:
    """On a proxy in FP32: on the base itself, BF16's rounding can be as large as a fault."""
    config = read_text_config(base, remote_code=False, generic=generic)
    family = family_of(base, generic=generic)
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(()):
        torch.default_generator.manual_seed(0)
        proxy = Path(scratch)
        shapes = family.write_proxy(base, config, proxy, "cpu", 0, remote_code=False)
        bench = Bench(Runtime(), shapes, tiny=proxy, family=family)
        report = holding(cached_steps)(Variant(bench, "torch", "fp32"))
    if report.failures:
        raise GateFailed(
            f"harness cannot decode with this base, a {config.model_type}: a step from its caches "
            f"differs from a whole pass ({report.worst})",
            report,
        )
