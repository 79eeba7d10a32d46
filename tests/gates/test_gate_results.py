import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.config import Runtime
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import Outcome, could_not_run, plan
from harness.gates.engine.report import Figure, Report
from harness.gates.engine.results import summarise
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.receipts.codec import read_receipt

PASSED = Outcome(Report([Figure("dq", "relative error", 1e-7, 1e-5)]))
REFUSED = Outcome(obstacle="no FP32", refused=True)


def results(fp32, bf16, backends=("torch", "fla")):
    jobs = plan("repeat", Bench(Runtime(), QWEN_SHAPES["qwen3.5-9b"]), ["attention"], backends)
    return summarise(
        dict(zip(jobs, (fp32, bf16), strict=True)), backends, "harness check"
    ).as_json()


def test_bf16_decides_alone_only_after_an_explicit_refusal_which_is_kept():
    excused = results(REFUSED, PASSED)
    assert not excused["failures"]
    assert excused["gates"]["attention/flash/fp32"]["cause"] == "no FP32"
    assert excused["backends"] == {"attention": {"flash": ["bf16"]}}
    assert results(Outcome(obstacle="it crashed"), PASSED)["failures"]
    assert len(results(REFUSED, Outcome(obstacle="it crashed"))["failures"]) == 2


def test_an_empty_comparison_and_nan_both_fail():
    failures = results(Outcome(), Outcome(Report([Figure("dq", "error", float("nan"), 1.0)])))
    assert "nothing was compared" in failures["failures"][0]
    assert "dq: error nan, over 1" in failures["failures"][1]


def test_a_receipt_says_when_fla_was_left_out():
    assert "fla was not checked" in results(PASSED, PASSED, ["torch"])["unchecked"][0]
    assert not results(PASSED, PASSED)["unchecked"]


def test_an_advisory_case_is_recorded_and_only_it_stops_nothing():
    jobs = plan("parity", Bench(Runtime(), QWEN_SHAPES["qwen3.5-9b"]), ["conv"], ["fla"])
    failed = Outcome(Report([Figure("dx", "relative error", 1.5, 1e-5)]))
    summary = summarise(dict.fromkeys(jobs, failed), ["fla"], "harness check").as_json()
    assert ["state-gradient" in warning for warning in summary["warnings"]] == [True, True]
    assert len(summary["failures"]) == len(jobs) - 2


def test_a_cause_holds_no_absolute_path():
    cause = could_not_run(OSError("cannot load /home/someone/lib/libcuda.so")).obstacle
    assert cause == "OSError: cannot load libcuda.so"


def check(folder, *arguments, shadow=None):
    paths = [str(path) for path in (shadow, Path(__file__).parents[2]) if path]
    return subprocess.run(
        [sys.executable, "-m", "harness", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_check_runs_in_an_empty_folder_and_its_receipt_verifies(tmp_path):
    done = check(
        tmp_path, "check", "--kernel", "delta", "--backend", "torch", "--receipt", "--json"
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["findings"]) == (0, "pass", [])
    assert read_receipt(tmp_path / "receipts/check.json").results["gates"] == report["gates"]
    assert check(tmp_path, "verify").returncode == 0


@pytest.mark.slow
def test_a_kernel_that_cannot_run_exits_3_with_its_cause_and_its_command(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "fla").mkdir()
    (tmp_path / "fla/__init__.py").write_text("raise RuntimeError('built for another torch')")
    case = "parity/kda/fla/fp32/length-1"
    done = check(tmp_path, "check", "--case", case, shadow=tmp_path)
    assert done.returncode == 3
    assert "built for another torch" in done.stdout
    again = shlex.split(done.stdout.partition("run it again: ")[2].splitlines()[0])
    assert (again[:2], again[-2:]) == (["harness", "check"], ["--case", case])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kernel", "gnd"], "--kernel gnd is unknown"),
        (["--case", "parity/none"], "matches no case"),
        (["--model", "."], "config.json"),
        (["--target", "layers.3.mlp.up_proj"], "picks a layer by its number"),
    ],
)
def test_bad_usage_exits_2(tmp_path, arguments, message):
    done = check(tmp_path, "check", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
