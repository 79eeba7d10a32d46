"""However a training is broken up or shared out, it ends with the same bytes. Dropout is on."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

from harness.project.dvc_yaml import Project
from harness.receipts.codec import read_receipt
from harness.recording.checkpoint_dir import receipt_md5, settle_finished
from tests.pipeline.driving import receipt_bytes, run, set_params
from tests.pipeline.forked import free_port

pytestmark = pytest.mark.xdist_group("own")


def trained(project):
    return read_receipt(project / "receipts/train.json")


def checkpoints(folder):
    return sorted(folder.glob("**/step-*.safetensors"))


def test_a_killed_run_goes_on_under_dvc_to_the_same_bytes(own, own_finished, forked, tmp_path):
    volume = {"HARNESS_CHECKPOINTS": str(tmp_path / "volume")}
    for step, resumed in ((2, None), (4, None), (8, 2)):
        codes, printed = forked.run(kill=(0, step), **volume)
        assert codes == [-SIGKILL]
        assert (f"resuming after step {resumed}," in printed) == bool(resumed)
    assert not (own / "receipts/train.json").exists()

    done = run(own, "dvc", "repro", **volume)

    assert "resuming after step 6," in done.stdout
    assert receipt_bytes(own) == receipt_bytes(own_finished)
    assert run(own, "dvc", "repro", **volume).stdout.count("Running stage") == 1
    assert not checkpoints(tmp_path / "volume")


def test_a_run_that_dvc_did_not_live_to_record_is_not_trained_again(own, forked):
    set_params(own, train={"seed": 1})
    forked.run()
    first = receipt_bytes(own)
    assert "resuming after step 12," in forked.run()[1]
    assert receipt_bytes(own) == first

    # Another project on the same volume has no such receipt, and does its own training.
    (own / "receipts/train.json").unlink()
    assert "starting at step 1: the last run of these inputs finished" in forked.run()[1]
    assert receipt_bytes(own) == first


@pytest.mark.parametrize(
    "spoil", [lambda b: b[: len(b) // 2], lambda b: b[:-9999] + bytes([b[-9999] ^ 1]) + b[-9998:]]
)
def test_a_torn_checkpoint_gives_way_to_the_one_before(own, own_finished, forked, spoil):
    forked.run(kill=(0, 9))
    newest = checkpoints(own)[-1]
    newest.write_bytes(spoil(newest.read_bytes()))
    _, printed = forked.run()
    assert f"not using the checkpoint {newest}" in printed
    assert "resuming after step 6," in printed
    assert trained(own).id == trained(own_finished).id


def test_a_checkpoint_of_other_inputs_is_not_used_and_the_run_says_so(own, own_finished, forked):
    lr = trained(own).inputs.config["train"]["lr"]
    set_params(own, train={"lr": 0.5})
    forked.run(kill=(0, 3))
    [other] = checkpoints(own)
    set_params(own, train={"lr": lr})
    _, printed = forked.run(kill=(0, 3))
    assert "starting at step 1" in printed
    assert "are for another train.lr" in printed

    [mine] = set(checkpoints(own)) - {other}
    shutil.copy(other, mine)
    _, printed = forked.run()
    assert "it was made from other inputs" in printed
    assert "starting at step 1: no checkpoint is whole" in printed
    assert trained(own).id == trained(own_finished).id
    assert other.exists()


def test_a_checkpoint_that_trained_other_answers_is_not_used(own, forked):
    forked.run(kill=(0, 3))
    set_params(own, data={"train_on": "last_answer"})
    assert run(own, "dvc", "repro", "data").returncode == 0
    _, printed = forked.run(kill=(0, 1))
    assert "are for another data.train_on" in printed


def test_other_peoples_folders_on_the_volume_are_left_alone(own, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CHECKPOINTS", str(tmp_path / "volume"))
    project = Project(own)
    for name, marker in (("job", ""), ("0" * 64, ""), ("1" * 64, receipt_md5(project, "train"))):
        (tmp_path / "volume" / name).mkdir(parents=True)
        (tmp_path / "volume" / name / "lock").touch()
        (tmp_path / "volume" / name / "finished").write_text(marker)
    settle_finished(project)
    assert sorted(path.name for path in (tmp_path / "volume").iterdir()) == ["0" * 64, "job"]


def test_a_volume_that_takes_no_writes_stops_the_run_at_once(own, forked):
    codes, printed = forked.run(HARNESS_CHECKPOINTS=str(own / "rows.csv"))
    assert (codes, "cannot write checkpoints" in printed) == ([2], True)


def test_on_another_runtime_the_gates_rerun_and_each_stretch_is_listed(own, forked):
    first_gates = read_receipt(own / "receipts/parity.json").id
    forked.run(kill=(0, 6))

    done = run(own, "dvc", "repro", FLA_USE_FAST_OPS="0")

    assert done.returncode == 0, done.stdout
    assert "Running stage 'parity'" in done.stdout
    receipt = trained(own)
    first, second = receipt.results["stretches"]
    assert [first["first"], first["last"], second["first"], second["last"]] == [1, 4, 5, 12]
    assert first["runtime"] != second["runtime"] == receipt.inputs.runtime
    assert first["gates"]["parity"] == first_gates != second["gates"]["parity"]
    assert receipt.results["repeatable"] is False
    assert "checkpoint" in receipt.inputs.artifacts
    assert run(own, "harness", "verify").returncode == 0
    assert run(own, "harness", "bundle", "-o", "out").returncode == 0
    assert len(list(own.glob("out/evidence/receipts/parity-*"))) == 2


@pytest.mark.parametrize("shard_base", [False, True])
def test_a_rank_that_dies_fails_the_others_and_another_count_resumes(
    own, own_finished, forked, shard_base
):
    set_params(own, train={"ranks": 4, "shard_base": shard_base})
    codes, printed = forked.run(ranks=4, kill=(2, 8))
    assert codes == [1, 1, -SIGKILL, 1]
    assert "another rank has died" in printed
    assert not (own / "receipts/train.json").exists()

    set_params(own, train={"ranks": 2})
    codes, printed = forked.run(ranks=2)

    assert (codes, "resuming after step 6," in printed) == ([0, 0], True)
    assert trained(own).outputs == trained(own_finished).outputs
    assert trained(own).results == trained(own_finished).results
    if shard_base:
        assert forked.run("evaluate", ranks=2)[0] == [0, 0]
        found, expected = (read_receipt(x / "receipts/evaluate.json") for x in (own, own_finished))
        assert found.inputs.config["train"] == {"shard_base": True, "ranks": 2}
        assert found.scoring.base == expected.scoring.base
        assert found.scoring.logits == expected.scoring.logits


def test_another_seed_is_another_adapter(own, own_finished, forked):
    set_params(own, train={"ranks": 4, "seed": 1})
    assert forked.run(ranks=4)[0] == [0] * 4
    assert trained(own).results["adapter"] != trained(own_finished).results["adapter"]


def test_two_torchrun_agents_join_and_give_the_bytes_of_one_rank(own, own_finished, tmp_path):
    set_params(own, train={"ranks": 2})
    second = shutil.copytree(own, tmp_path / "second-machine")
    flags = f"--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={free_port()}"
    with ThreadPoolExecutor(1) as pool:
        agent = ("torch.distributed.run", *flags.split(), "--node-rank=1", "-m", "stages.train")
        joining = pool.submit(run, second, *agent, DVC_STAGE="train")
        leading = run(own, "dvc", "repro", "train", HARNESS_TORCHRUN=f"{flags} --node-rank=0")
    for done in (leading, joining.result()):
        assert done.returncode == 0, done.stdout
    assert trained(own).inputs.config["train"]["ranks"] == 2
    assert trained(own).outputs == trained(own_finished).outputs
