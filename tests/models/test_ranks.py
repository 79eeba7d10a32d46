"""Ranks over gloo, with stand-ins for the GPUs and for NCCL's errors."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta
from functools import partial

import pytest
from torch import distributed

from harness.config import Runtime
from harness.errors import HarnessError, UsageError
from harness.gates.require import GATE_STAGES, require_gated
from harness.identity import runtime
from harness.models.distributed import Team, joined
from harness.receipts.receipt import Inputs, Receipt
from tests.pipeline.forked import free_port

TIME_OUT = 4
DRIVER = """
#include <stdio.h>
int cuInit(int _) { return 0; }
int nvmlInit_v2(void) { return 0; }
int cuDeviceGetCount(int *n) { *n = 3; return 0; }
int cuDeviceGet(int *handle, int index) { *handle = index; return index > 2; }
int cuDeviceGetName(char *to, int n, int h) { return !snprintf(to, n, h < 2 ? "new" : "old"); }
int cuDeviceGetAttribute(int *to, int what, int h) { *to = 8; return 0; }
int cuDeviceTotalMem_v2(size_t *to, int h) { *to = (size_t)12 << 30; return 0; }
int nvmlSystemGetDriverVersion(char *to, int n) { return !snprintf(to, n, "580"); }
"""


@pytest.fixture
def runtime_of_rank(tmp_path, monkeypatch):
    """On a machine with two GPUs of one kind, and a third of another."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the driver's stand-in needs Linux and a C compiler")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr(runtime, "_describe_gpu", runtime._describe_gpu.__wrapped__)

    def measure(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        return runtime.measure_runtime(Runtime(device="cuda"), ())

    return measure


def test_a_rank_on_a_gpu_that_was_not_gated_is_refused(runtime_of_rank):
    gate = Receipt("gate", "pass", Inputs(runtime=runtime_of_rank(0)), {}, {})
    gates = dict.fromkeys(GATE_STAGES, gate)
    require_gated(gates, runtime_of_rank(1), {}, "bf16")
    with pytest.raises(HarnessError, match="was 'new' and not 'old'; rank 2 needs a GPU like"):
        require_gated(gates, runtime_of_rank(2), {}, "bf16")
    with pytest.raises(UsageError, match="local rank 3 has no GPU of its own"):
        runtime_of_rank(3)


def test_once_torch_has_chosen_a_gpu_that_one_is_recorded(runtime_of_rank, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 2)
    assert runtime_of_rank(0)["gpu"]["name"] == runtime.describe_gpu()["name"] == "old"


def test_a_gpus_memory_is_known_and_is_no_part_of_the_runtime(runtime_of_rank):
    assert runtime_of_rank(0)["gpu"].keys() == {"name", "capability", "driver"}
    assert runtime.gpu_bytes() == 12 << 30


def be_a_rank(rank, port, leader_does, together, said):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    if leader_does.startswith("wait"):
        os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_USE_AGENT_STORE="True")
        distributed.default_pg_timeout = short = timedelta(seconds=TIME_OUT)
        distributed.init_process_group = partial(distributed.init_process_group, timeout=short)
    together.wait()

    def at(place):
        if rank == 0 and leader_does == f"wait {place}":
            time.sleep(TIME_OUT + 2)
        if rank == 0 and leader_does == f"die {place}":
            os._exit(1)
        return "went on"

    try:
        at("for the stage")
        with joined("cpu") as team:
            together.wait()  # or rank 0 may die while the other is still joining
            outcome = team.from_leader(lambda: at("for the checkpoints"))
            team.gather(at("in a step"))
    except HarnessError as error:
        outcome = str(error)
    if rank == 1:
        said.put(outcome)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leader_does", "words"),
    [
        ("wait for the stage", "went on"),
        ("wait for the checkpoints", "went on"),
        ("wait in a step", "another rank has died, or cannot be reached"),
        ("die for the checkpoints", "another rank has died"),
    ],
)
def test_only_a_wait_for_rank_0s_locks_outlasts_the_time_out(leader_does, words):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.imports"])
    # The store is torchrun's agent's, or else rank 0's, so that it dies with it.
    agent = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = agent.port if leader_does.startswith("wait") else free_port()
    shared = (str(port), leader_does, context.Barrier(2), said := context.Queue())
    ranks = [context.Process(target=be_a_rank, args=(n, *shared), daemon=True) for n in range(2)]
    for rank in ranks:
        rank.start()
    assert said.get(timeout=120).startswith(words)
    for rank in ranks:
        rank.join()


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            "NCCL error in: NCCLUtils.cpp:77, invalid usage\nncclInvalidUsage: This usually "
            "reflects invalid usage.\nLast error:\nDuplicate GPU detected",
            "^NCCL cannot connect the GPUs.*Duplicate GPU detected$",
        ),
        ("ncclSystemError\nLast error:\nConnect timed out", "^NCCL cannot connect"),
        ("ncclRemoteError: a remote process exited", "^another rank has died"),
        ("CUDA out of memory", "^an exchange between the ranks failed: CUDA out of memory"),
    ],
)
def test_a_failed_exchange_is_told_by_its_cause(monkeypatch, message, words):
    def fail(*_):
        raise distributed.DistBackendError(message)

    monkeypatch.setattr(distributed, "all_gather_object", fail)
    with pytest.raises(HarnessError, match=words):
        Team(0, 2).gather("value")


@pytest.mark.skipif(distributed.is_nccl_available(), reason="this torch has NCCL")
def test_a_torch_without_nccl_is_no_dead_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda _: None)
    alone = iter([(distributed.HashStore(), 0, 2)])
    monkeypatch.setattr("harness.models.distributed.rendezvous", lambda *_, **__: alone)
    with pytest.raises(UsageError, match=r"cannot join over nccl: .*NCCL built in"), joined("cuda"):
        pytest.fail("it joined")
