"""What would stop `train` at its first row is told by the probe."""

import json
import subprocess

import pytest

from harness.config import Data, Model
from harness.errors import UsageError
from harness.pipeline.probe import require_usable_format
from harness.probe.try_format import try_format
from harness.project.dvc_yaml import Project
from tests.models.checkpoints import TEMPLATE, write_checkpoint
from tests.pipeline.driving import run, set_params

CHATS = {"task": "generate", "train": "chats.jsonl", "test": 0.5, "messages": "messages"}
NO_SYSTEM = "{{ raise_exception('no system role') if messages[0].role == 'system' }}" + TEMPLATE


@pytest.fixture
def project(tmp_path, monkeypatch, isolated):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "base", "llama")
    shapes = [("user", "assistant")] * 3 + [("system", "user", "assistant")]
    chats = ([{"role": role, "content": "Hi"} for role in roles] for roles in shapes)
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    return tmp_path


@pytest.mark.parametrize("base", ["base", "tiny"])
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}", "the chat template refuses"),
        ("{{ messages[0].content }}", "does not give its prompt and then the completion"),
        (NO_SYSTEM, "refuses row 4: no system role"),
    ],
)
def test_a_template_that_cannot_serve(project, base, template, words):
    data = Data(**CHATS, chat_template="own.jinja")
    (project / "own.jinja").write_text(TEMPLATE)
    try_format(data, Model(base))
    (project / "own.jinja").write_text(template)
    with pytest.raises(UsageError, match=words):
        try_format(data, Model(base))


def test_a_base_that_lacks_its_template_or_its_tokenizer(project):
    (project / "base/chat_template.jinja").unlink()
    for base in ("base", "tiny"):
        with pytest.raises(UsageError, match="no chat template"):
            try_format(Data(**CHATS), Model(base))
    try_format(Data(), Model("base"))
    (project / "base/tokenizer.json").write_text("{")
    with pytest.raises(UsageError, match="cannot load the tokenizer"):
        try_format(Data(), Model("base"))
    (project / "base/tokenizer.json").unlink()
    with pytest.raises(UsageError, match="there is no tokenizer"):
        try_format(Data(), Model("base"))


def test_dvc_stops_at_the_probe_whichever_stage_is_asked_for(project):
    assert run(project, "harness", "init").returncode == 0
    set_params(project, data=CHATS, model={"base": "base"})
    (project / "base/chat_template.jinja").unlink()
    done = run(project, "dvc", "repro", "parity")
    assert done.returncode != 0
    assert "probe: the base has no chat template" in done.stdout
    assert (done.stdout.count("Running stage"), "Traceback" in done.stdout) == (1, False)


def test_only_a_pass_is_remembered_and_only_for_the_same_inputs(project, monkeypatch):
    (project / "dvc.yaml").write_text("stages: {train: {cmd: python -m stages.train}}")
    (project / "params.yaml").write_text(json.dumps({"data": CHATS}))
    found, codes = Project(project), [2, 0, 0]
    assert "train" in found.stages
    monkeypatch.setattr("harness.identity.cache._SETTLE_NS", 0)
    monkeypatch.setattr("subprocess.run", lambda c: subprocess.CompletedProcess(c, codes.pop(0)))
    with pytest.raises(SystemExit, match="2"):
        require_usable_format(found, {"base": "a"})
    for base, left in (("a", [0]), ("a", [0]), ("b", [])):
        require_usable_format(found, {"base": base})
        assert codes == left


def test_to_classify_the_probe_only_looks_for_a_tokenizer(project):
    (project / "dvc.yaml").write_text("stages: {train: {cmd: python -m stages.train}}")
    (project / "params.yaml").write_text("model: {base: base}")
    (project / "base/tokenizer.json").write_text("{")
    require_usable_format(Project(project), {})
    (project / "base/tokenizer.json").unlink()
    with pytest.raises(UsageError, match="there is no tokenizer"):
        require_usable_format(Project(project), {})
    (project / "dvc.yaml").write_text("stages: {train: {cmd: python my_own.py}}")
    require_usable_format(Project(project), {})
