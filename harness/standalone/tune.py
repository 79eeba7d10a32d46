"""Make this GPU's kernel plan: what `harness tune` runs."""

from collections.abc import Callable
from pathlib import Path

import torch

from harness.config import Runtime
from harness.errors import UsageError
from harness.identity.runtime import require_device
from harness.kernels import backends
from harness.kernels.launch import plan
from harness.kernels.packing import Packing
from harness.models.determinism import set_determinism
from harness.models.shapes import Shapes, read_shapes


def tune(output: Path, model: Path | None, rows: int, tokens: int) -> plan.Timings:
    """Gated DeltaNet is the one kernel in training whose config fla would choose by timing."""
    shapes = read_shapes(model) if model else Shapes()
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"cannot write the plan to {output}: give a file in a folder that exists")
    require_device("cuda")
    set_determinism(Runtime(device="cuda"), seed=0)
    work = _delta_net_step(shapes, rows, tokens)
    plan.compile_configs(work)
    timings = plan.time_configs(work)
    timed_on = {"rows": rows, "tokens": tokens, "value_heads": shapes.linear_num_value_heads}
    plan.write_plan(output, plan.fastest(timings), timed_on)
    return timings


def _delta_net_step(shapes: Shapes, rows: int, tokens: int) -> Callable[[], object]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(1, rows * tokens, *shape, device="cuda")

    keys = (shapes.linear_num_key_heads, shapes.linear_key_head_dim)
    heads, size = shapes.linear_num_value_heads, shapes.linear_value_head_dim
    q, k, v, dy = (draw(*shape).bfloat16() for shape in (keys, keys, (heads, size), (heads, size)))
    g, beta = -0.1 * draw(heads).sigmoid(), draw(heads).sigmoid().bfloat16()
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, g, beta)]
    rule, packing = backends.packed_gdn("fla", "cuda"), Packing.of([tokens] * rows, "cuda")
    return lambda: torch.autograd.grad(rule(packing, *inputs), inputs, dy)
