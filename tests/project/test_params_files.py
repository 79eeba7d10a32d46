"""Params that no file system or parser can follow are refused with one message."""

import json

import pytest
from dvc.fs import localfs
from dvc.utils.serialize import load_path
from ruamel.yaml.scanner import Scanner

from harness.errors import UsageError
from harness.pipeline.probe import main as probe
from harness.project.dvc_yaml import Declaration, Project
from harness.project.params import parse_mapping
from harness.receipts.external_inputs import ROLES, find_external


def aliases(form, first="[x]", levels=40):
    lines = [f"a{n}: &a{n} " + form.replace("*", f"*a{n - 1}") for n in range(1, levels)]
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize("opening", ["[", "{", "{a: ", "- ", "? ", "[{"])
def test_deep_nesting_is_refused_before_it_is_scanned(opening, monkeypatch):
    reached, fetch = [], Scanner.fetch_more_tokens

    def watched(scanner):
        reached.append(len(scanner.possible_simple_keys))
        return fetch(scanner)

    monkeypatch.setattr(Scanner, "fetch_more_tokens", watched)
    with pytest.raises(UsageError, match=r"params\.yaml, line 2: it is nested more than 64"):
        parse_mapping(f"a:\n  {opening * 20_000}".encode(), "params.yaml")
    assert 64 < len(reached) < 1200


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("dvc.yaml", aliases("[*, *, *]"), "its aliases repeat more than 250,000 values"),
        ("dvc.yaml", aliases("{<<: [*, *, *]}", "{k: 1}"), "its aliases repeat"),
        ("dvc.yaml", aliases("[*, *, *]", "x" * 64_000, levels=8), "its aliases repeat"),
        ("dvc.yaml", aliases("[*]", levels=600), "nested more than 64"),
        ("dvc.yaml", "a: &a [*a]", "Circular"),
        ("dvc.yaml", "a: !!bool maybe", "cannot read dvc.yaml"),
        ("dvc.yaml", "? [[a]]\n: 1", "dvc.yaml"),
        ("m.toml", "a = " + "[" * 20_000, "nested more than 64"),
        ("m.toml", "a." * 600 + "a = 1", "nested more than 64"),
        ("m.json", '{"a":' * 20_000, "nested more than 64"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_past_a_limit_is_refused(name, content, words):
    with pytest.raises(UsageError, match=words):
        parse_mapping(content.encode(), name)


def test_ordinary_aliases_and_nesting_are_read():
    values = parse_mapping(b"a: &a {k: [1]}\nb: {<<: *a, j: 2}\nc: " + b"[" * 60 + b"]" * 60, "p")
    assert (values["a"], values["b"]) == ({"k": [1]}, {"k": [1], "j": 2})


@pytest.mark.parametrize(
    "name", ["a\0b", "~a\0", "x" * 300, "x/" * 3000, "\ud800", "loop"], ids=len
)
@pytest.mark.parametrize("role", ROLES)
def test_a_name_that_no_file_can_have(role, name, tmp_path, monkeypatch, isolated, capsys):
    data = {"task": "generate", "train": "dvc.yaml", "test": 0.1, "chat": True}
    params = {"data": data, "model": {}, "kernels": {}}
    section, key = role.split(".")
    params[section][key] = name
    (tmp_path / "params.yaml").write_text(json.dumps(params))
    (tmp_path / "dvc.yaml").write_text("stages: {}")
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        probe()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"probe: {role}: ")
    assert ("cannot name a file" in line, line.isprintable(), len(line) < 250) == (True,) * 3
    with pytest.raises(UsageError, match="cannot name a file"):
        find_external(Project(tmp_path), Declaration("data"), role)


@pytest.mark.parametrize(
    ("name", "content"),
    [("p.TOML", "[a]\nb = 1"), ("p.Json", '{"a": {"b": NaN}}'), ("p.YAML", "a: {b: 1}")],
)
def test_a_suffix_in_capitals_is_read_as_dvc_reads_it(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    theirs = load_path(str(tmp_path / name), localfs)
    assert json.dumps(parse_mapping(content.encode(), name)) == json.dumps(theirs)


def test_params_in_python_are_refused_in_capitals_too():
    with pytest.raises(UsageError, match="params in Python are not read"):
        parse_mapping(b"a: int = 1", "p.PY")
