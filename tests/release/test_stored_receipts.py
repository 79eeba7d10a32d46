"""What release e7a9d8c wrote is still read, and what it did not record is said."""

import shutil

import pytest

from tests.release.surface import restore


@pytest.fixture
def old(bare):
    restore("programs", bare.root)
    return bare


def test_they_verify_and_an_output_that_was_ignored_whole_is_pointed_out(old):
    verified = old.verify()
    assert (verified.code, verified.found()) == (0, set())
    assert verified.only("ignored", "remarks")["found"] == ["runs/one"]
    assert "lock-unchecked" not in verified.out
    old.edit("metrics.json", "0.9", "1.0")
    assert ("artifact", "metrics.json") in old.verify().found()


def test_dvc_is_held_to_the_files_and_without_them_that_is_said_to_be_unchecked(old):
    old.write("adapter/harness.json", "{}")
    old.dvc("commit", "-f")
    shutil.copy(old / "given/harness.json", old / "adapter")
    assert old.verify().only("lock")["path"] == "adapter"
    shutil.rmtree(old / "adapter")
    verified = old.verify("--allow-missing")
    assert (verified.code, verified.only("lock-unchecked", "remarks")["path"]) == (0, "adapter")


def test_a_note_is_known_by_its_bytes(old):
    assert "accuracy 0.9" in old.harness("audit", "given").out
    old.edit("given/harness.json", '"billing", "tech"', '"tech", "billing"')
    audited = old.harness("audit", "given", "--json")
    assert (audited.found(), audited.json["others"]) == ({("near-match", "given")}, [])


def test_a_replay_compares_the_figures_that_they_have(old):
    assert old.harness("replay", "--json").json["same"] == ["train", "score"]
    old.edit("score.sh", "0.9", "0.6")
    old.commit()
    assert old.harness("replay", "--json").json["parted"] == "score"
