"""An adapter's note and tokenizer are part of what was scored."""

import json
import shutil

import numpy
import pytest
from safetensors.numpy import save_file

from harness.identity.artifacts import identify, identify_cached
from harness.project.dvc_yaml import Project
from harness.receipts.store import find_maker

NOTE = {"labels": {"intent": ["billing", "tech"]}, "format": {"suffix": ""}}


def score(project, folder, accuracy):
    project.write("next", json.dumps({"accuracy": accuracy}))
    flags = ("--name", f"score-{accuracy}", "--input", folder, "--metrics", f"{accuracy}.json")
    assert project.harness("run", *flags, "--", "cp", "next", f"{accuracy}.json").code == 0


def credited(project, target):
    audited = project.harness("audit", target, "--json").json
    return [run["metrics"] for run in (*audited["traces"], *audited["others"]) if run["metrics"]]


@pytest.fixture
def project(bare):
    bare.write("given/adapter_config.json", '{"r": 1}')
    bare.write("given/harness.json", json.dumps(NOTE))
    bare.write("given/tokenizer.json", "{}")
    save_file({"q.lora_A.weight": numpy.ones(1)}, bare / "given/adapter_model.safetensors")
    bare.harness("run", "--name", "train", "--output", "made", "--", "cp", "-r", "given", "made")
    score(bare, "made", 81)
    shutil.copytree(bare / "made", bare / "copy")
    return bare


CHANGES = {
    "classes": ("harness.json", json.dumps(NOTE | {"labels": {"intent": ["tech", "billing"]}})),
    "suffix": ("harness.json", json.dumps(NOTE | {"format": {"suffix": "?"}})),
    "no note": ("harness.json", None),
    "tokenizer": ("tokenizer.json", '{"a": 1}'),
    "template": ("chat_template.jinja", "{{ messages }}"),
}


@pytest.mark.parametrize(("name", "text"), CHANGES.values(), ids=CHANGES)
def test_the_same_tensors_with_another_meaning_are_another_adapter(project, name, text):
    before = identify_cached(project / "copy")
    project.write(f"copy/{name}", text) if text else (project / "copy" / name).unlink()
    assert identify(project / "copy")["adapter"] == before["adapter"]
    assert project.harness("diff", "made", "copy").code == 1
    assert project.harness("audit", "copy", "--json").found() == {("near-match", "copy")}
    assert credited(project, "copy") == []
    assert find_maker(Project(project.root), before["adapter"], project / "copy") is None
    score(project, "copy", 28)
    assert credited(project, "copy") == [{"accuracy": 28}]
    for target in ("made", "receipts/train.json", before["adapter"]):
        assert credited(project, target) == [{"accuracy": 81}]
    assert "of unknown origin" in project.harness("audit", "receipts/score-28.json").out


def test_a_note_saved_again_and_a_macs_files_change_nothing(project):
    text = json.dumps(NOTE, indent=4, sort_keys=True).replace("\n", "\r\n")
    (project / "copy/harness.json").write_bytes(text.encode("utf-8-sig"))
    (project / "copy/._adapter_model.safetensors").write_bytes(b"\0\5\26\7")
    assert project.harness("diff", "made", "copy").code == 0
    assert credited(project, "copy") == [{"accuracy": 81}]
    adapter = identify(project / "copy")["adapter"]
    assert find_maker(Project(project.root), adapter, project / "copy").stage == "train"
    assert project.harness("run", "--input", "copy", "--", "true").code == 0


def test_a_copy_without_its_tokenizer_is_known_with_a_remark(project):
    (project / "copy/tokenizer.json").unlink()
    audited = project.harness("audit", "copy", "--json")
    assert (audited.code, ("no-tokenizer", "copy") in audited.found("remarks")) == (0, True)
