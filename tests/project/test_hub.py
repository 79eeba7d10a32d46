"""One commit on the hub is one base, whatever the cache holds and its files are called."""

import json
import threading

import numpy
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save

from harness.config import Model
from harness.errors import UsageError
from harness.identity.base import SHARD_INDEX, identify_base
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file
from harness.project.dvc_yaml import Declaration, Project
from harness.project.hub import cached_snapshot, fetch_snapshot
from harness.receipts.external_inputs import BASE, find_external
from tests.project.mock_hub import COMMIT, NAME, MockHub


def weights(*names):
    return save({name: numpy.ones(2, "float32") for name in names})


def as_json(**values):
    return json.dumps(values).encode()


SMALL = {
    "config.json": b"{}",
    "tokenizer_config.json": b"{ }",
    "tokenizer.json": b"{  }",
    "merges.txt": b"a b",
    "chat_template.jinja": b"{{ messages }}",
}
PLAIN = SMALL | {"model.safetensors": weights("a", "b")}
OWN_CODE = {"config.json": as_json(auto_map={"AutoModel": "m.M"}), "m.py": b"1", "n.py": b"2"}
STRAYS = {"README.md": b"Hi", "onnx/config.json": b"[]", "adapter_config.json": b"{} "}
APPLE_DOUBLE = b"\0\5\26\7"
LAYOUTS = {
    "plain": PLAIN,
    "shards": SMALL
    | {"one[1].safetensors": weights("a"), "more/two.safetensors": weights("b")}
    | {SHARD_INDEX: as_json(weight_map={"a": "one[1].safetensors", "b": "more/two.safetensors"})},
    "no index": SMALL | {"x.safetensors": weights("a"), "y.safetensors": weights("b")},
    "named by the config": SMALL
    | {"config.json": as_json(transformers_weights="w.safetensors")}
    | {"w.safetensors": weights("a", "b")},
    "templates": PLAIN | {"additional_chat_templates/default.jinja": b"{{ 1 }}"},
    "tekken": {name: PLAIN[name] for name in PLAIN if name != "tokenizer.json"}
    | {"tekken.json": b"[1]", "chat_template.json": b"[2]"},
}


@pytest.fixture
def hub(tmp_path, monkeypatch, isolated):
    with MockHub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        server.files = dict(PLAIN)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(revision=COMMIT, **settings):
    return fetch_snapshot(Model(NAME, revision, **settings), revision)


def fill_file_by_file(names):
    """As transformers does, which leaves no listing."""
    for name in names:
        hf_hub_download(NAME, name, revision=COMMIT)


def identity_on_disk(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return identify_base(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_cache_gives_the_base_that_a_folder_of_its_files_is(hub, tmp_path, monkeypatch, layout):
    files = LAYOUTS[layout]
    expected = identity_on_disk(tmp_path / "folder", files)
    assert expected["weights"] == identity_on_disk(tmp_path / "plain", PLAIN)["weights"]
    second_copy = {} if layout == "no index" else {"consolidated.safetensors": weights("a")}
    hub.files = files | STRAYS | second_copy | {"._x.safetensors": APPLE_DOUBLE}
    assert identify_base(fetch()) == expected
    assert set(hub.asked) & hub.files.keys() == files.keys()

    snapshot = snapshot_download(NAME, revision=COMMIT)
    hub.asked.clear()
    assert identify_base(fetch()) == identify_base(cached_snapshot(NAME, COMMIT)) == expected
    assert hub.asked == []
    for name in files:
        (tmp_path / snapshot / name).unlink()
        assert cached_snapshot(NAME, COMMIT) is None
        assert identify_base(fetch()) == expected

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another"))
    fill_file_by_file(hub.files.keys() - {"merges.txt"})
    assert identify_base(fetch()) == expected


@pytest.mark.parametrize("remote_code", [False, True])
def test_code_is_part_of_it_only_if_it_may_run_whoever_fetched_it(hub, remote_code):
    hub.files |= OWN_CODE
    fill_file_by_file(["config.json"])
    clean = identify_base(fetch(remote_code=remote_code))
    assert ("code" in clean) == remote_code
    snapshot_download(NAME, revision=COMMIT)
    assert identify_base(fetch(remote_code=remote_code)) == clean


@pytest.mark.parametrize("revision", [COMMIT, "main"])
def test_offline_a_whole_cache_serves_and_a_part_is_refused(hub, monkeypatch, capsys, revision):
    folder = fetch(revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(revision) == folder
    assert "warning" not in capsys.readouterr().err
    (folder / "merges.txt").unlink()
    with pytest.raises(UsageError, match=r"cannot fetch .*merges\.txt"):
        fetch(revision)


def test_offline_a_cache_with_no_listing_serves_with_a_warning(hub, tmp_path, monkeypatch, capsys):
    fill_file_by_file(PLAIN)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = fetch()
    assert identify_base(folder) == identity_on_disk(tmp_path / "folder", PLAIN)
    assert "has no list of the files" in capsys.readouterr().err
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match="only a part"):
        fetch()


def test_a_download_that_breaks_off_is_one_message_and_the_next_goes_on(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.broken = {"model.safetensors"}
    with pytest.raises(UsageError, match=r"^model\.base: cannot fetch .*$"):
        fetch()
    assert cached_snapshot(NAME, COMMIT) is None
    hub.broken = set()
    assert fetch() == cached_snapshot(NAME, COMMIT)


@pytest.mark.parametrize("listed", [True, False])
def test_a_review_finds_a_partly_cached_base_absent(hub, tmp_path, listed):
    recorded = identity_on_disk(tmp_path / "folder", PLAIN)
    (tmp_path / "params.yaml").write_bytes(as_json(model={"base": NAME, "revision": COMMIT}))

    def found():
        hub.asked.clear()
        _, path = find_external(Project(tmp_path), Declaration("train"), BASE, recorded)
        assert hub.asked == []
        return path and identify_base(path)

    fill_file_by_file(PLAIN.keys() - {"merges.txt"})
    if listed:
        snapshot_download(NAME, revision=COMMIT, allow_patterns="*.json")
    assert found() is None
    fill_file_by_file(["merges.txt"])
    assert found() == recorded
    (cached_snapshot(NAME, COMMIT) / "model.safetensors").write_bytes(weights("other"))
    assert found()["weights"] != recorded["weights"]


@pytest.mark.parametrize("name", ["config.json", SHARD_INDEX, "adapter_config.json"])
def test_a_review_does_not_take_a_damaged_base_for_an_absent_one(tmp_path, name):
    identity_on_disk(tmp_path / "base", LAYOUTS["shards"])
    (tmp_path / "params.yaml").write_bytes(as_json(model={"base": "base"}))
    (tmp_path / "base" / name).write_text("{")
    assert find_external(Project(tmp_path), Declaration("train"), BASE)[1] == tmp_path / "base"
    with pytest.raises(UsageError, match=name):
        identify_base(tmp_path / "base")
    (tmp_path / "base/config.json").unlink()
    assert find_external(Project(tmp_path), Declaration("train"), BASE)[1] is None


def test_files_that_decide_nothing_leave_a_folders_digests_as_they_were(tmp_path):
    before = identity_on_disk(tmp_path, PLAIN | OWN_CODE)
    tokenizer = {name: digest_file(tmp_path / name) for name in SMALL if name != "config.json"}
    assert before["tokenizer"] == digest_value(tokenizer)
    unread = ["tekken.json", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
    unread += ["._m.py", "._model.safetensors", "._config.json"]
    assert identity_on_disk(tmp_path, dict.fromkeys(unread, APPLE_DOUBLE)) == before


@pytest.mark.parametrize(
    ("files", "name"),
    [
        (LAYOUTS["templates"], "additional_chat_templates/default.jinja"),
        (LAYOUTS["tekken"], "tekken.json"),
        (LAYOUTS["tekken"], "chat_template.json"),
        (
            PLAIN | {"tokenizer_config.json": as_json(fast_tokenizer_files=["tokenizer.4.json"])},
            "tokenizer.4.json",
        ),
    ],
)
def test_a_rarer_file_that_decides_the_tokens_has_a_digest_beside_the_others(tmp_path, files, name):
    before, after = identity_on_disk(tmp_path, files), identity_on_disk(tmp_path, {name: b"new"})
    assert {part for part in after if after[part] != before.get(part)} == {"tokenizer_extras"}


def test_the_weights_are_those_that_the_config_names(tmp_path):
    expected = identity_on_disk(tmp_path, LAYOUTS["named by the config"])
    assert identity_on_disk(tmp_path, {"model.safetensors": weights("unused")}) == expected


@pytest.mark.parametrize(
    ("shard", "words"),
    [
        ("gone.safetensors", "lacks gone.safetensors"),
        *((name, "no safetensors file") for name in ("../a.safetensors", "._a.safetensors", "a")),
    ],
)
def test_an_index_may_list_only_weights_that_are_in_the_folder(tmp_path, shard, words):
    files = dict.fromkeys(["../a.safetensors", "._a.safetensors", "a"], weights("a"))
    index = {SHARD_INDEX: as_json(weight_map={"a": shard})}
    with pytest.raises(UsageError, match=words):
        identity_on_disk(tmp_path / "base", SMALL | files | index)
