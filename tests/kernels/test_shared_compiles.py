"""Real compiles for an H100, which need no GPU as long as nothing is loaded or launched."""

import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from harness.gates.engine.workers import fresh_processes
from harness.kernels.launch import sharing
from harness.kernels.ops import pointwise
from tests.kernels.hopper import Hopper

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def compile_with_another(folder):
    import triton

    def note(*, src, cache_hit, **_):
        if not cache_hit:
            (folder / f"compiled-{src.name}-{os.getpid()}").touch()
        (folder / f"has-{src.name}-{os.getpid()}").touch()

    triton.runtime.driver.set_active(Hopper())
    triton.knobs.compilation.listener = note
    x = torch.ones(4, 64, requires_grad=True)
    with patch.object(torch.cuda, "current_device", int), patch.object(sharing, "load_kernel"):
        sharing.share_compiles()
        (folder / f"ready-{os.getpid()}").touch()
        wait_for(folder, "ready-*", 2)
        with sharing.compiling_in_background():
            pointwise.glu(x, x, silu=True).sum().backward()
        with pytest.raises(AttributeError, match="launcher"):  # it has come as far as the launch
            pointwise.glu(x, x, silu=True)
        wait_for(folder, "compiled-glu_backward-*", 1)


def wait_for(folder, pattern, count):
    deadline = time.monotonic() + 120
    while len(list(folder.glob(pattern))) < count and time.monotonic() < deadline:
        time.sleep(0.01)


def test_two_processes_that_want_a_kernel_at_once_compile_it_once(tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    with fresh_processes(2, "1", environment) as pool:
        list(pool.map(compile_with_another, [tmp_path] * 2))

    def kernels(kind):
        return sorted(Path(path).name.split("-")[1] for path in tmp_path.glob(f"{kind}-*"))

    assert kernels("compiled") == ["glu_backward", "glu_forward"]
    assert kernels("has").count("glu_forward") == 2
