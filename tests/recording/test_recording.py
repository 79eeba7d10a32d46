"""`harness.stage` and `record`: what is refused, and what reaches a receipt."""

import contextlib
import os
import py_compile
import sys
from pathlib import Path

import pytest
from attrs import frozen

from harness.config import Runtime
from harness.errors import HarnessError, UsageError
from harness.identity.artifacts import identify
from harness.project.dvc_yaml import Declaration, Project
from harness.project.params import read_mapping
from harness.receipts.redaction import describe_command
from harness.receipts.store import find_maker
from harness.recording.stage import record
from tests.toy.project import ADAPTER, WEIGHTS


def run_stage(toy, name):
    environment = os.environ | {"DVC_STAGE": name}
    return toy.call("python", f"code/{name}.py", env=environment, check=False)


@contextlib.contextmanager
def recording(folder, declared, **options):
    with (
        contextlib.chdir(folder.root),
        record(Project(folder.root), declared, None, ["tool"], (), **options) as run,
    ):
        yield run


def test_a_rerun_elsewhere_gives_the_same_bytes(toy):
    before = (toy / "receipts/train.json").read_bytes()
    assert run_stage(toy, "train").code == 0
    assert (toy / "receipts/train.json").read_bytes() == before
    assert str(toy.root).encode() not in before


@pytest.mark.slow
def test_a_failed_gate_leaves_evidence_and_stops_what_follows(toy):
    toy.edit("code/lib/kernel.py", "weight + rate", "weight + rate + 1")
    assert toy.dvc("repro", check=False).code != 0
    assert toy.receipt("gate").results["failures"] == ["step is off by 1"]
    before = toy.receipt("train").id
    refused = run_stage(toy, "train")
    assert refused.code == 1
    assert "upstream gate does not hold: its verdict is fail" in refused.err
    assert toy.receipt("train").id == before
    found = toy.harness("verify", "--json", "--allow-stale", "--allow-missing")
    assert found.code == 1
    assert {("failed", "verdict"), ("upstream", "gate")} <= found.found()


def test_a_changed_upstream_artifact_is_refused(toy):
    toy.edit("artifacts/data/test.txt", "19", "18")
    assert "artifacts/data/test.txt is not the file" in run_stage(toy, "train").err


def test_an_undeclared_import_names_the_line_to_add(toy):
    toy.write("code/extra.py", "")
    toy.edit("code/data.py", "import harness", "import extra\nimport harness")
    done = run_stage(toy, "data")
    assert done.code == 1
    assert "deps of data:\n      - code/extra.py" in done.err
    assert not (toy / "receipts/data.json").exists()


def test_a_source_edited_between_its_import_and_the_first_digest_is_refused(toy):
    edit = "import harness\nopen('code/lib/kernel.py', 'a').write('# edited')"
    toy.edit("code/gate.py", "import harness", edit)
    assert "code/lib/kernel.py changed after this process began" in run_stage(toy, "gate").err


@pytest.mark.slow
def test_bytecode_that_hides_an_edit_is_refused_and_removed(toy):
    kernel = toy / "code/lib/kernel.py"
    cached = py_compile.compile(kernel, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    stat = kernel.stat()
    toy.edit("code/lib/kernel.py", "weight + rate", "weight - rate")
    os.utime(kernel, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "outdated bytecode for code/lib/kernel.py" in run_stage(toy, "gate").err
    assert not os.path.lexists(cached)
    assert "step is off by 2" in run_stage(toy, "gate").err


def test_bad_params_leave_the_receipt_alone(toy):
    toy.edit("params.yaml", "lr: 2", "lr: [2")
    done = run_stage(toy, "train")
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert "params.yaml, line" in done.err
    assert toy.git("status", "--short", "receipts") == ""


@pytest.mark.parametrize("undone", [False, True])
def test_an_input_edited_during_the_work_leaves_no_receipt(bare, undone):
    def work():
        with recording(bare, Declaration("job", deps=("in.txt",))):
            bare.write("in.txt", "two")
            if undone:
                bare.write("in.txt", "one")

    bare.write("in.txt", "one")
    with pytest.raises(HarnessError, match=r"in\.txt changed while the stage ran"):
        work()
    assert not (bare / "receipts/job.json").exists()


def test_a_ready_config_and_an_outside_input_are_recorded_by_role(bare, toy):
    @frozen
    class Config:
        runtime: Runtime
        batch: int = 4

    options = {"config": Config(Runtime(threads=1)), "outside": {"adapter": toy / ADAPTER}}
    with recording(bare, Declaration("score", outs=("out.txt",)), **options) as run:
        run.output("out.txt").write_text("done")
    inputs = bare.receipt("score").inputs
    runtime = {"device": "cpu", "threads": 1, "portable": False}
    assert inputs.config == {"runtime": runtime, "batch": 4}
    assert inputs.artifacts == {"adapter": identify(toy / ADAPTER) | {"outside": True}}
    verified = bare.harness("verify", "--json")
    assert verified.code == 0
    assert ("outside", "adapter") in verified.found("remarks")
    with (
        pytest.raises(HarnessError, match="adapter changed while"),
        recording(bare, Declaration("score"), **options),
    ):
        (toy / WEIGHTS).touch()


def test_a_run_outside_dvc_cannot_take_a_stages_receipt(toy):
    with (
        pytest.raises(UsageError, match="belongs to a stage"),
        recording(toy, Declaration("train")),
    ):
        pass


def test_the_maker_of_an_adapter_is_found_among_current_and_kept_receipts(toy):
    adapter, train = identify(toy / ADAPTER)["adapter"], toy.receipt("train")
    toy.harness("keep")
    (toy / "receipts/train.json").unlink()
    assert find_maker(Project(toy.root), adapter).id == train.id
    assert find_maker(Project(toy.root), "0" * 64) is None


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        (["--hf-token", "abc"], ["--hf-token", "<redacted>"]),
        (["--api_key=abc"], ["--api_key=<redacted>"]),
        (["--args=model=m,token=abc,n=1"], ["--args=model=m,token=<redacted>,n=1"]),
        (["tool --password abc -v"], ["tool --password <redacted> -v"]),
        (['{"api_key": "abc"}'], ['{"api_key": <redacted>}']),
        (["https://me:abc@example.invalid/a"], ["https://<redacted>@example.invalid/a"]),
        (["x-from-the-environment"], ["x-<redacted>"]),
        (["hf_" + "a" * 30], ["<redacted>"]),
        (["--max-tokens", "5", "--tokenizer=t"], ["--max-tokens", "5", "--tokenizer=t"]),
        (["/home/me/data.csv", "base=/srv/m"], ["<outside>/data.csv", "base=<outside>/m"]),
        (["--out=/project/out"], ["--out=out"]),
    ],
)
def test_a_command_holds_no_secret_and_no_absolute_path(monkeypatch, given, recorded):
    monkeypatch.setenv("PGPASSWORD", "from-the-environment")
    described = describe_command([sys.executable, *given], Project(Path("/project")))
    assert described == ["python", *recorded]


def test_no_secret_of_the_environment_reaches_a_receipt(bare, monkeypatch):
    for name in ("HF_TOKEN", "FLA_API_KEY"):
        monkeypatch.setenv(name, "swordfish")
    monkeypatch.setenv("FLA_USE_FAST_OPS", "1")
    with recording(bare, Declaration("job")) as run:
        run.report(settings={"header": ["token swordfish"]})
    assert "swordfish" not in (bare / "receipts/job.json").read_text()
    assert bare.receipt("job").inputs.runtime["environment"]["FLA_USE_FAST_OPS"] == "1"


def test_params_are_yaml_1_2_and_a_repeated_key_is_an_error(bare):
    bare.write("params.yaml", "\ufefflr: 1e-4\r\nflag: no\r\nday: 2024-01-02\r\n")
    assert read_mapping(bare / "params.yaml") == {"lr": 1e-4, "flag": "no", "day": "2024-01-02"}
    bare.write("params.yaml", "lr: 1\nlr: 2\n")
    with pytest.raises(UsageError, match="line 2: found duplicate key"):
        read_mapping(bare / "params.yaml")
