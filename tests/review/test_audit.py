import json
import os
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from harness.identity.artifacts import identify
from tests.toy.project import ADAPTER, WEIGHTS


def audit(project, *target):
    return project.harness("audit", "--json", *target)


def accuracies(result):
    runs = result.json["traces"] + result.json["others"]
    return sorted(run["scores"]["size"]["accuracy"] for run in runs if run["scores"])


def old_receipt(toy, stage):
    return json.loads(toy.git("show", f"first:receipts/{stage}.json"))["predicate"]


def test_from_a_score_to_everything_behind_it(toy):
    score = toy.receipt("evaluate")
    identity = score.results["scores"]["size"]["identity"]
    targets = ("receipts/evaluate.json", "artifacts/evaluate/metrics.json", score.id[:8], identity)
    for target in targets:
        result = audit(toy, target)
        (trace,) = result.json["traces"]
        assert (result.code, trace["id"], result.json["remarks"]) == (0, score.id, [])
    assert trace["adapter"] == identify(toy / ADAPTER)["adapter"]
    assert trace["made_by"]["id"] == toy.receipt("train").id
    assert list(trace["data"]) == ["artifacts/data/test.txt"]
    assert trace["backends"] == {"train": {"step": {"backend": "python", "calls": 4}}}
    assert trace["gates"] == {"gate": {"step/python/fp32": "pass"}}
    assert trace["code"]["commit"] == toy.git("rev-parse", "HEAD")
    assert trace["code"]["date"] == toy.git("log", "-1", "--format=%cI")
    assert (trace["code"]["author"], trace["code"]["signature"]) == (
        "Toy <toy@example.invalid>",
        "none",
    )
    assert f"adapted identity {identity[:8]}" in toy.harness("audit", score.id).out


def test_an_old_score_has_its_own_ancestors_and_says_what_can_be_had(toy):
    def places():
        (trace,) = audit(toy, old_receipt(toy, "evaluate")["id"]).json["traces"]
        assert trace["made_by"]["id"] == old_receipt(toy, "train")["id"]
        return {name: f["at"] for s in trace["lineage"] for name, f in s["artifacts"].items()}

    found = places()
    assert (found[WEIGHTS], found["artifacts/train/steps.csv"]) == ("cache", "git")
    assert found["raw.csv"] == "tree"
    shutil.rmtree(toy / ".dvc/cache")
    assert places()[WEIGHTS] == "nowhere"


def test_a_stray_adapter_is_found_though_renamed_and_saved_again(toy, tmp_path):
    stray = tmp_path / "final_v2"
    toy.harness("get", old_receipt(toy, "evaluate")["results"]["adapter"], "-o", stray)
    weights, config = stray / "adapter_model.safetensors", stray / "adapter_config.json"
    save_file(load_file(weights), weights, {"format": "pt"})
    resaved = json.loads(config.read_text()) | {"target_modules": ["q", "k"], "peft_version": "9"}
    config.write_text(json.dumps(resaved))
    result = audit(toy, stray)
    assert result.json["traces"][0]["id"] == old_receipt(toy, "train")["id"]
    assert (result.code, accuracies(result)) == (0, [0.7])
    config.write_text(json.dumps(resaved | {"lora_alpha": 64}))
    result = audit(toy, stray)
    assert (result.code, accuracies(result)) == (1, [])
    assert result.only("near-match")["stage"] == "train"
    assert "not its own" in toy.harness("audit", stray).out


@pytest.mark.slow
def test_the_table_has_the_scores_of_history_and_of_experiments(toy):
    toy.dvc("exp", "run", "--temp", "-n", "fast", "-S", "train.lr=2.5")
    toy.git("checkout", "-q", "--", ".")
    result = audit(toy)
    assert accuracies(result) == [0.7, 0.9, 1.0]
    assert [run["experiment"] for run in result.json["others"] if run["experiment"]] == ["fast"]
    assert "(1 experiment)" in toy.harness("audit").out
    assert ("param", "train.lr") in toy.harness("diff", "--json", "HEAD", "fast").found()


def test_kept_receipts_outlive_a_squash_and_the_lock_that_named_their_files(toy, tmp_path):
    score = toy.receipt("evaluate")
    assert toy.harness("keep").code == 0
    toy.git("checkout", "-q", "first", "--", ".")
    shutil.rmtree(toy / ADAPTER)
    shutil.rmtree(toy / ".git")
    toy.git("init", "-q")
    toy.commit()
    result = audit(toy, score.id)
    assert (result.code, len(result.json["traces"][0]["lineage"])) == (0, 4)
    assert toy.harness("get", score.results["adapter"], "-o", tmp_path / "back").code == 0
    assert identify(tmp_path / "back")["adapter"] == score.results["adapter"]


def test_half_a_chain_is_not_kept_and_not_called_ungated(toy):
    shutil.rmtree(toy / ".git")
    (toy / "receipts/gate.json").unlink()
    assert toy.harness("keep").code == 3
    assert not (toy / "receipts/kept").exists()
    result = audit(toy, "receipts/train.json")
    assert (result.code, result.json["traces"][0]["gated"]) == (3, None)
    assert ("no-history", "git") in result.found("remarks")


def test_a_receipt_that_only_a_merge_or_its_dropped_side_holds_is_found(toy):
    def rescored(note):
        return toy.reissue("evaluate", inputs={"command": [note]}).id

    toy.git("checkout", "-q", "-b", "side")
    on_side = rescored("side")
    toy.commit()
    toy.git("checkout", "-q", "main")
    toy.git("merge", "-q", "--no-ff", "--no-commit", "-s", "ours", "side")
    in_merge = rescored("merge")
    toy.commit()
    toy.git("branch", "-q", "-D", "side")
    rescored("later")
    assert {on_side, in_merge} <= {run["id"] for run in audit(toy).json["others"]}


def test_it_finds_the_commit_that_holds_the_sources_or_says_that_none_does(toy):
    toy.edit("code/data.py", "import harness", "import harness  # uncommitted")
    toy.call("python", "code/data.py", env=os.environ | {"DVC_STAGE": "data"})
    toy.git("commit", "-qm", "Only the receipt", "receipts")
    assert "none has this code/data.py" in toy.harness("audit", "receipts/data.json").out
    later = toy.commit()
    toy.edit("code/data.py", "uncommitted", "edited again")
    toy.commit()
    assert audit(toy, "receipts/data.json").json["traces"][0]["code"]["commit"] == later


def test_a_shallow_clone_warns_and_cannot_tell(toy, tmp_path):
    old = old_receipt(toy, "evaluate")["id"]
    shallow = toy.clone(tmp_path / "shallow", "--depth=1")
    assert "this clone is shallow" in shallow.harness("audit").out
    assert (audit(shallow, old).code, audit(toy, "0" * 12).code) == (3, 1)
    assert audit(toy, "no/such/path").code == 2


def test_a_receipt_saved_as_utf_16_is_still_found(toy):
    odd = toy.reissue("evaluate", inputs={"command": ["again"]})
    path = toy / "receipts/evaluate.json"
    path.write_bytes(path.read_text().encode("utf-16"))
    assert audit(toy, odd.id[:8]).json["traces"][0]["current"]


def test_an_ambiguous_prefix_is_refused(toy):
    toy.reissue("gate", results={"a": "abcdef" + "0" * 58, "b": "abcdef" + "1" * 58})
    assert "ambiguous" in toy.harness("audit", "abcdef").err


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_a_signature_is_good_only_once_it_is_checked(toy, tmp_path):
    def signature():
        return audit(toy, "receipts/evaluate.json").json["traces"][0]["code"]["signature"]

    toy.call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
    toy.git("config", "gpg.format", "ssh")
    toy.git("commit", "-q", "--amend", "--no-edit", f"-S{tmp_path / 'key'}")
    assert signature() == "present, not checked here"
    (tmp_path / "signers").write_text(f"toy {(tmp_path / 'key.pub').read_text()}")
    toy.git("config", "gpg.ssh.allowedSignersFile", tmp_path / "signers")
    assert signature() == "good (toy)"


def test_a_project_below_the_top_of_its_repository(toy, tmp_path):
    shutil.rmtree(toy / ".git")
    outer = type(toy)(tmp_path)
    outer.git("init", "-q")
    commit = outer.commit()
    assert audit(toy, "receipts/train.json").json["traces"][0]["code"]["commit"] == commit
    assert toy.harness("diff", "--json").json["same"] == ["data", "gate", "train", "evaluate"]


@pytest.mark.parametrize(
    ("change", "gated"),
    [({}, True), ({"device": "cuda"}, False), ({"packages": {"numpy": {"sha256": "0"}}}, False)],
)
def test_a_gate_vouches_only_for_its_own_device_and_packages(toy, change, gated):
    runtime = toy.receipt("gate").inputs.runtime | {"packages": {"numpy": {"sha256": "1"}}}
    gate = toy.reissue("gate", inputs={"runtime": runtime})
    toy.reissue("train", inputs={"runtime": runtime | change, "upstream": {"gate": gate.id}})
    assert audit(toy, "receipts/train.json").json["traces"][0]["gated"] is gated


def test_a_wrapped_score_is_ungated_until_it_cites_a_gate(toy, empty_python):
    score = [
        "--input",
        ADAPTER,
        "--metrics",
        "m.json",
        "--",
        "sh",
        "-c",
        "echo '{\"a\":1}' >m.json",
    ]
    toy.harness("run", "--name", "mine", *score)
    text = toy.harness("audit", "m.json").out
    assert "ungated" in text
    assert "made by train" in text
    assert "declared as an input, not observed" in text
    toy.harness("run", "--name", "mine", "--input", "receipts/gate.json", *score)
    assert "ungated" not in toy.harness("audit", "m.json").out
    assert "mine" in [run["stage"] for run in audit(toy, ADAPTER).json["others"]]
    assert toy.harness("verify").code == 0
