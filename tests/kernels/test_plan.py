"""The kernel plan: how it is made, when it is refused, and that launches follow it."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from harness.config import Runtime
from harness.errors import HarnessError, NotRun, UsageError
from harness.gates.engine import jobs
from harness.gates.engine.gate import Bench, Gate, Variant
from harness.gates.engine.report import Figure, Report
from harness.gates.require import require_planned_launches
from harness.kernels.launch import plan
from harness.kernels.launch.launches import Launches, pinned_launches, planned
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.standalone.tune import tune

HERE = {"gpu": "NVIDIA H200", "fla": "0.6.2", "triton": "3.6.0"}
CONFIGS = {"kernel": "TILE=32 warps=2 stages=3"}


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "describe_target", lambda: HERE)
    plan.write_plan(tmp_path / "plan.json", CONFIGS, {"rows": 8})
    return tmp_path / "plan.json"


@pytest.fixture
def tuner():
    """Triton's real autotuner, over a launcher that stands for the compiled kernel."""
    triton = pytest.importorskip("triton")

    def kernel(x, size):
        raise AssertionError

    def launch(x, size, *, num_warps, TILE, **_):
        if size * TILE > 100:
            raise triton.runtime.errors.OutOfResources(size * TILE, 100, "shared memory")
        return TILE, num_warps

    configs = [triton.Config({"TILE": t}, num_warps=w) for w in (2, 4) for t in (64, 32)]
    function = SimpleNamespace(fn=kernel, run=launch)
    return triton.runtime.Autotuner(function, ["x", "size"], configs, ["size"], None, None)


def test_a_plan_is_read_back_where_it_was_made(written):
    assert plan.read_plan(written, "cuda") == CONFIGS
    with pytest.raises(UsageError, match="is for a GPU"):
        plan.read_plan(written, "cpu")


@pytest.mark.parametrize("key", HERE)
def test_a_plan_from_elsewhere_is_refused_by_name(written, monkeypatch, key):
    monkeypatch.setattr(plan, "describe_target", lambda: HERE | {key: "other"})
    with pytest.raises(UsageError, match=f"for the {key} {HERE[key]}, and this is other"):
        plan.read_plan(written, "cuda")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"configs": {}}, "not a kernel plan"),
        ({"configs": {"kernel": 4}}, "not a kernel plan"),
        ({"for": None}, "not a kernel plan"),
    ],
)
def test_a_malformed_plan_is_refused(written, change, message):
    written.write_text(json.dumps(json.loads(written.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        plan.read_plan(written, "cuda")


def test_an_unreadable_plan_is_refused(written):
    written.write_text("<<<<<<< HEAD")
    with pytest.raises(UsageError, match="is not JSON"):
        plan.read_plan(written, "cuda")
    with pytest.raises(UsageError, match="cannot read"):
        plan.read_plan(written.parent / "absent.json", "cuda")


@pytest.mark.parametrize("ran", [{"kernel": {"TILE=64 bf16"}}, {"unnamed": {"TILE=32 bf16"}}])
def test_a_run_that_cites_a_plan_and_left_it_is_refused(ran):
    require_planned_launches({"kernel": "TILE=32"}, Launches(configs={"kernel": {"TILE=32 bf16"}}))
    require_planned_launches({}, Launches(configs=ran))
    with pytest.raises(HarnessError, match="not the kernel plan's config"):
        require_planned_launches({"kernel": "TILE=32"}, Launches(configs=ran))


def test_a_planned_config_is_taken_and_never_gives_way(tuner):
    x = torch.zeros(1, dtype=torch.bfloat16)
    with pinned_launches() as launches:
        with planned(CONFIGS):
            assert tuner.run(x, 1) == (32, 2)
        assert tuner.run(x.float(), 1) == (64, 4)
        for config in ("TILE=64 warps=2 stages=3", "TILE=16 warps=2 stages=3"):
            with planned({"kernel": config}), pytest.raises(NotRun, match="run `harness tune`"):
                tuner.run(x, 2)
    assert launches.sorted_configs() == {
        "kernel": ["TILE=32 warps=2 stages=3 bf16", "TILE=64 warps=4 stages=3 fp32"]
    }


@pytest.mark.parametrize(("precision", "taken"), [("bf16", (32, 2)), ("fp32", (64, 4))])
def test_the_gates_run_the_plan_in_bf16(tuner, monkeypatch, precision, taken):
    seen = []

    def case(_):
        with pinned_launches():
            seen.append(tuner.run(None, 1))
        return Report([Figure("x", "error", 0, 1)])

    monkeypatch.setitem(jobs.GATES, "toy", Gate("toy", list, lambda _: {"case": case}))
    monkeypatch.setattr(jobs, "set_determinism", lambda *_: None)
    bench = Bench(Runtime(), QWEN_SHAPES["qwen3.5-9b"], plan=tuple(CONFIGS.items()))
    jobs.run_job(jobs.Job("parity", "toy", "case", Variant(bench, "fla", precision)))
    assert seen == [taken]


def test_tuning_takes_the_fastest_config_that_fits_every_launch(tuner, monkeypatch):
    def clock(launch, **_):
        tile, warps = launch()
        return warps / tile

    monkeypatch.setattr("triton.testing.do_bench", clock)
    timings = plan.time_configs(lambda: [tuner.run(None, size) for size in (1, 2)])
    assert timings["kernel"]["TILE=64 warps=2 stages=3"] == math.inf
    assert plan.fastest(timings) == CONFIGS
    with pytest.raises(NotRun, match="none of the launch configs"):
        plan.fastest(plan.time_configs(lambda: tuner.run(None, 9)))
    with pytest.raises(NotRun, match="nothing to plan"):
        plan.fastest({})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_tuning_without_a_gpu_says_so_and_keeps_the_old_plan(written):
    before = written.read_bytes()
    with pytest.raises(HarnessError, match=r"(?i)cuda|GPU"):
        tune(written, None, 8, 2048)
    assert written.read_bytes() == before
