"""A portable run that moves between runtimes: other threads, and other instruction sets.

This one classifies with a plain decoder. examples/portable generates with Qwen3.5.
"""

import json
import shutil
from functools import partial
from signal import SIGKILL

import pytest

from harness.config.structuring import structure
from harness.errors import UsageError
from harness.kernels.portable import VERSION
from harness.models.families import PRESETS, family_of, require_portable
from harness.probe.params import Params
from harness.project.dvc_yaml import Project
from harness.project.params import read_mapping
from harness.receipts.codec import read_receipt
from harness.receipts.portable import model_code
from harness.review.restore.checkout import move_to_the_cpu
from tests.models.checkpoints import write_checkpoint
from tests.pipeline import forgers
from tests.pipeline.driving import run, set_params
from tests.pipeline.test_spot_checks import check, commit, rewrite_receipt, train_again

pytestmark = pytest.mark.xdist_group("portable")
OLD_CPU = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


def repro(project, **variables):
    done = run(project, "dvc", "repro", **variables)
    assert done.returncode == 0, done.stdout
    commit(project)
    return done.stdout


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    place = tmp_path_factory.mktemp("portable")
    write_checkpoint(place / "base", "llama")
    assert run(place, "harness", "init", "project").returncode == 0
    rows = ({"text": f"{n}%3=", "rest": str(n % 3)} for n in range(40))
    (project := place / "project").joinpath("rows.jsonl").write_text(
        "\n".join(map(json.dumps, rows))
    )
    set_params(
        project,
        runtime={"threads": 1, "portable": True},
        kernels={"check": []},
        model={"base": str(place / "base")},
        data={
            "train": "rows.jsonl",
            "text": "text",
            "labels": ["rest"],
            "validation": 0.1,
            "test": 0.2,
        },
        train={"steps": 6, "batch": 6, "micro_batch": 3, "dropout": 0.1, "schedule": "cosine"}
        | {"weight_decay": 0.1, "checkpoint_every": 2, "snapshot_every": 2, "validate_every": 3},
    )
    repro(project)
    return project


@pytest.fixture
def own(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "project")


def receipt(project, stage):
    return read_receipt(project / f"receipts/{stage}.json")


def test_it_resumes_on_another_runtime_and_stays_repeatable(own, finished, forked):
    assert forked.run(kill=(0, 4))[0] == [-SIGKILL]
    set_params(own, runtime={"threads": 2})
    assert "resuming after step 2," in repro(own, ATEN_CPU_CAPABILITY="avx2")

    for stage in ("build", "train", "evaluate"):
        moved, unbroken = receipt(own, stage), receipt(finished, stage)
        assert (moved.outputs, moved.results["portable"]) == (unbroken.outputs, VERSION)
        assert moved.inputs.runtime != unbroken.inputs.runtime
    assert moved.scoring.logits == unbroken.scoring.logits
    training = receipt(own, "train").training
    assert [segment.runtime["threads"] for segment in training.segments] == [1, 2]
    assert training.repeatable is None
    _, text, _ = forked.harness("diff", "HEAD~1")
    assert "build, train, evaluate: same bits on another machine" in text
    for command in (["verify"], ["audit", "receipts/evaluate.json"]):
        code, text, _ = forked.harness(*command)
        assert (code, "which changes no portable bit" in text) == (0, True), text

    done = run(own, "harness", "replay", "train", ATEN_CPU_CAPABILITY="avx2")

    assert (done.returncode, "same bits: train" in done.stdout) == (0, True), done.stdout


def test_two_ranks_give_the_bits_of_one(own, finished, forked):
    set_params(own, train={"ranks": 2})
    codes, printed = forked.run(ranks=2)
    assert codes == [0, 0], printed
    assert receipt(own, "train").outputs == receipt(finished, "train").outputs


def as_if_on_a_gpu(recorded):
    for section in (recorded.inputs.params, recorded.inputs.config):
        section["runtime"]["device"] = "cuda"
    recorded.inputs.runtime.update(device="cuda", gpu={"name": "another"})


def test_a_spot_check_holds_it_to_its_bits_on_any_machine(own, forked):
    rewrite_receipt(own, as_if_on_a_gpu)
    done = run(own, "harness", "replay", "--sample", "3", **OLD_CPU)
    assert (done.returncode, "the runtime here differs" in done.stdout) == (0, True), done.stdout

    rewrite_receipt(own, lambda recorded: recorded.results.update(portable=VERSION - 1))
    assert check(forked)[0] == 3
    train_again(forked, partial(forgers.swap_a_batch, 3))
    rewrite_receipt(own, as_if_on_a_gpu)
    code, report = check(forked)
    assert (code, [finding["step"] for finding in report["findings"]]) == (1, [3])


def test_files_that_other_libraries_wrote_are_no_pass_and_no_forgery(own, forked):
    def change(recorded):
        recorded.outputs["artifacts/train/adapter/adapter_config.json"]["sha256"] = "0" * 64
        recorded.inputs.runtime["packages"]["peft"]["version"] = "0.1"

    rewrite_receipt(own, change)
    code, report = check(forked, "--steps", "0:2")
    assert (code, report["findings"][0]["kind"]) == (3, "other-libraries")
    rewrite_receipt(own, lambda recorded: recorded.results.update(adapter="0" * 64))
    assert check(forked, "--steps", "0:2")[0] == 1


def test_a_stage_that_claims_to_be_a_gate_is_still_held_to_its_bits(own):
    def change(recorded):
        recorded.results.update(gates=receipt(own, "parity").results["gates"], parameters=1)
        recorded.inputs.runtime["cpu"]["model"] = "another"

    rewrite_receipt(own, change, "build")
    done = run(own, "harness", "replay", "build", "--json")
    assert (done.returncode, '"parted": "build"' in done.stdout) == (1, True), done.stdout


@pytest.mark.parametrize(("package", "version"), [("torch", "1+cu130"), ("transformers", "2")])
def test_a_resume_is_portable_under_another_build_but_not_another_version(package, version):
    ours = {"torch": {"version": "1+cpu"}, "transformers": {"version": "1"}}
    theirs = ours | {package: {"version": version}}
    is_same = model_code({"packages": ours}) == model_code({"packages": theirs})
    assert is_same == (package == "torch")


@pytest.mark.parametrize(("portable", "device"), [(True, "cpu"), (False, "cuda")])
def test_a_replay_without_a_gpu_moves_only_a_portable_run(own, portable, device):
    set_params(own, runtime={"device": "cuda", "portable": portable})
    move_to_the_cpu(Project(own))
    assert read_mapping(own / "params.yaml")["runtime"]["device"] == device


@pytest.mark.parametrize(
    ("other", "key"),
    [
        ({"kernels": {"use": "fla"}}, "kernels.use"),
        ({"kernels": {"plan": "plan.json"}}, "kernels.plan"),
        ({"evaluate": {"delta": "fused"}}, "evaluate.delta"),
        ({"evaluate": {"graphs": True}}, "evaluate.graphs"),
        ({"train": {"delta": "fused", "precision": "bf16"}}, "train.delta"),
    ],
)
def test_faster_kernels_cannot_go_with_it(other, key):
    structure({"runtime": {"device": "cuda"}} | other, Params)
    with pytest.raises(UsageError, match=f"{key}.*runtime.portable"):
        structure({"runtime": {"device": "cuda", "portable": True}} | other, Params)


@pytest.mark.parametrize("other", [{"packing": True}, {"dropout": 0.1}])
def test_its_graphs_take_padded_rows_and_no_dropout(other):
    runtime, train = {"runtime": {"portable": True}}, {"graphs": True, "packing": False}
    structure(runtime | {"train": train}, Params)
    with pytest.raises(UsageError, match=r"graphs need train\.packing: false and train\.dropout"):
        structure(runtime | {"train": train | other}, Params)


def test_any_other_family_is_refused_by_name(own, forked):
    set_params(own, model={"family": "generic"})
    codes, printed = forked.run("build")
    assert (codes, "this base's family is generic" in printed) == ([2], True)
    require_portable(family_of(PRESETS["qwen3.5-9b"]), remote_code=False)
    with pytest.raises(UsageError, match="family is kimi_linear"):
        require_portable(family_of(PRESETS["kimi-linear-48b-a3b"]), remote_code=False)
    with pytest.raises(UsageError, match="own code"):
        require_portable(family_of(PRESETS["qwen3.5-9b"]), remote_code=True)
