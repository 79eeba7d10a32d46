import json
import shutil

from harness.identity.artifacts import identify
from tests.toy.project import ADAPTER, WEIGHTS


def first_adapter(toy):
    receipt = json.loads(toy.git("show", "first:receipts/evaluate.json"))
    return receipt["predicate"]["results"]["adapter"]


def spoil(store):
    for path in store.glob("files/md5/*/*"):
        if b"lora_A" in path.read_bytes():
            path.chmod(0o644)
            path.write_bytes(path.read_bytes()[:-1] + b"!")


def test_push_clone_get_pull_and_verify_with_a_folder_remote(toy, tmp_path):
    toy.write(
        ".dvc/config", f"[core]\nremote = store\n['remote \"store\"']\nurl = {tmp_path}/store\n"
    )
    toy.commit()
    # DVC pushes an old commit only to a remote that the config of that commit, or a local one, has.
    shutil.copy(toy / ".dvc/config", toy / ".dvc/config.local")
    toy.dvc("push", "--all-commits")
    clone, old = toy.clone(tmp_path / "clone"), first_adapter(toy)
    assert "3 files in DVC's remote" in clone.harness("audit", old).out
    assert clone.harness("get", old[:10], "-o", "old").code == 0
    assert identify(clone / "old")["adapter"] == old
    assert clone.harness("verify").code == 3
    clone.dvc("pull")
    assert clone.harness("verify").code == 0
    spoil(tmp_path / "store")
    refused = clone.harness("get", old, "-o", "again")
    assert refused.code == 1
    assert "in DVC's remote is corrupt" in refused.err
    assert not (clone / "again").exists()


def test_a_file_comes_back_by_its_sha256_or_its_weights_digest(toy):
    digests = identify(toy / WEIGHTS)
    shutil.rmtree(toy / ADAPTER)
    for kind in ("sha256", "weights"):
        assert toy.harness("get", digests[kind], "-o", f"back/{kind}").code == 0
        assert identify(toy / f"back/{kind}")["sha256"] == digests["sha256"]


def test_a_cache_in_another_folder_is_read(toy, tmp_path):
    (toy / ".dvc/cache").rename(tmp_path / "shared")
    toy.write(".dvc/config", "[cache]\ndir = ../../shared\n")
    assert toy.harness("get", first_adapter(toy), "-o", "old").code == 0


def test_get_loses_nothing_and_writes_nothing_unchecked(toy):
    old = first_adapter(toy)
    assert toy.harness("get", old, "-o", "raw.csv").code == 2
    assert toy.harness("get", "0" * 64, "-o", "out").code == 3
    spoil(toy / ".dvc/cache")
    assert toy.harness("get", old, "-o", "out").code == 1
    shutil.rmtree(toy / ".dvc/cache")
    assert toy.harness("get", old, "-o", "out").code == 3
    assert toy.git("status", "--short") == ""


def test_an_old_revision_replays_to_the_same_bits_and_the_tree_is_untouched(toy):
    toy.write("code/train.py", "raise SystemExit('the live tree must not run')")
    before = toy.git("status", "--short", "--ignored")
    result = toy.harness("replay", "train", "--rev", "first")
    assert (result.code, result.out) == (0, "same bits: train\n")
    assert f"executes the code of {toy.git('rev-parse', 'first')[:8]}" in result.err
    assert toy.git("status", "--short", "--ignored") == before


def test_replay_names_the_first_step_that_differs_even_of_a_frozen_stage(toy, monkeypatch):
    toy.edit("dvc.yaml", "params: [train]", "params: [train]\n    frozen: true")
    toy.commit()
    monkeypatch.setenv("TOY_DRIFT", "3")
    result = toy.harness("replay", "train")
    assert result.code == 1
    assert result.out.endswith("the bits first part in train, at step 3\n")


def test_another_runtime_is_said_first_and_the_ancestors_run_again(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("MKL_CBWR", "AVX2")
    result = toy.clone(tmp_path / "clone").harness("replay", "train", "--json")
    assert result.err.startswith("the runtime here differs: environment.MKL_CBWR")
    assert (result.code, result.json["same"]) == (0, ["data", "gate", "train"])


def test_a_replay_that_fails_is_never_the_same_bits(toy):
    toy.write("code/data.py", "raise SystemExit(7)")
    toy.commit()
    result = toy.harness("replay", "data", "--json")
    assert (result.code, result.json["same"]) == (3, [])
    assert ("other-source", "code/data.py") in result.found("remarks")
    assert toy.harness("replay", "nothing").code == 2
