"""`harness check-server` against real `llama-server`s, right and wrong."""

import contextlib
import shutil
import sys

import gguf
import pytest
from attrs import evolve

from benchmarks.serving import projects
from benchmarks.serving.servers import KEY, OTHER_TEMPLATE
from harness.evaluation.reference import read_reference
from harness.export.config import Export
from harness.export.readme import make_readme
from harness.project.layout import REFERENCE
from harness.serving import endpoint
from harness.serving.endpoint import Endpoint
from tests.serving.conftest import MODEL
from tests.serving.relay import listening, relayed

pytestmark = [pytest.mark.xdist_group("served"), pytest.mark.filterwarnings("ignore")]


def check(project, url, *flags):
    done = project.harness("check-server", url, "--json", *flags)
    assert "server_check" in done.out, done
    return done.code, done.json["server_check"]["outcome"]


def test_the_right_adapter_passes_on_every_draw_and_the_receipt_says_how_closely(project, right):
    drawn = set()
    for seed in range(4):
        assert check(project, right, f"--seed={seed}") == (0, "adapter")
        seen = project.receipt("server").server_check
        assert seen.divergence < seen.bound < seen.base_divergence
        assert seen.visible_scale >= 0.75
        drawn.add(frozenset(seen.rows))
    assert len(drawn) == 4
    assert seen.bound == project.receipt("export").export_check.bound
    assert KEY not in (project / "receipts/server.json").read_text()
    assert project.verify().code == 0
    for target in ("receipts/server.json", f"{MODEL}/adapter.gguf", "artifacts/train/adapter"):
        assert right in project.harness("audit", target).out
    assert f"observed at {right} (adapter)" in project.harness("audit").out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "base"),
        (["--lora-scaled", "ADAPTER:0.5"], "other-model"),
        (["--lora-scaled", "ADAPTER:0.9"], "other-model"),
        (["--lora-scaled", "ADAPTER:1.1"], "other-model"),
        (["--lora", "ADAPTER", "--chat-template", OTHER_TEMPLATE], "template"),
    ],
)
def test_a_wrong_server_fails_with_its_cause_whatever_its_api(project, serve, options, cause):
    with serve(*options) as url, relayed(url, KEY) as generic:
        assert check(project, url) == check(project, generic) == (1, cause)
    assert project.receipt("server").verdict == "fail"


def test_half_the_layers_fail(project, serve, tmp_path):
    projects.write_half_the_layers(projects.source_of(project.root), tmp_path / "half.gguf")
    with serve("--lora", tmp_path / "half.gguf") as url:
        assert check(project, url) == (1, "other-model")


def test_another_stop_token_fails(project, serve):
    digit = read_reference(project / REFERENCE).rows[0].tokens[-2]
    for change, fault, through_openai in (
        ("eos_token_id=int:0", "goes on after", (3, "unknown")),
        (f"eom_token_id=int:{digit}", f"{digit}, inside an answer", (1, "stop-token")),
    ):
        with (
            serve("--lora", "ADAPTER", "--override-kv", f"tokenizer.ggml.{change}") as url,
            relayed(url, KEY) as generic,
        ):
            assert check(project, generic) == through_openai
            assert check(project, url) == (1, "stop-token")
        assert fault in project.receipt("server").server_check.faults["stop-token"]


def test_thinking_by_default_fails_unless_the_clients_turn_it_off(project, serve):
    source = projects.source_of(project.root)
    template = source.template + "{% if enable_thinking %}<think>{% endif %}"
    with serve("--lora", "ADAPTER", "--chat-template", template) as url, relayed(url, KEY) as other:
        assert check(project, url) == check(project, other) == (1, "template")
        assert check(project, url, "--explicit-thinking") == (0, "adapter")
    readme = make_readme(
        evolve(source, format=evolve(source.format, chat_template=template)), Export("gguf-lora")
    )
    flags = readme.partition("adapter.gguf")[2].splitlines()[0].split()
    with serve("--lora", "ADAPTER", "--chat-template", template, *flags) as url:
        assert check(project, url) == (0, "adapter")


def test_a_server_that_goes_away_keeps_its_fault_and_leaves_no_old_pass(
    project, serve, right, monkeypatch
):
    monkeypatch.setattr(endpoint, "_PAUSES", ())
    assert check(project, right) == (0, "adapter")
    with listening(lambda *_: (503, {})) as url:
        assert check(project, url) == (3, "unknown")
    assert project.receipt("server").verdict == "fail"
    with serve() as url, relayed(url, KEY, openai_alone=False, busy=["/apply-template"]) as flaky:
        assert check(project, flaky) == (1, "base")
    assert project.harness("check-server", right, "--timeout=1e30").code == 2


def test_another_tokenizer_fails(project, serve, tmp_path):
    model = shutil.copyfile(project / MODEL / "base.gguf", tmp_path / "other.gguf")
    tokens = gguf.GGUFReader(model, "r+").fields["tokenizer.ggml.tokens"]
    first, second = (tokens.parts[tokens.data[tokens.contents().index(x)]] for x in "au")
    first[0], second[0] = second[0], first[0]
    with serve("--lora", "ADAPTER", "--model", model) as url:
        assert check(project, url) == (1, "tokenizer")


def listing(change):
    def answering(answer):
        for choice in answer.get("choices", ()):
            for place in (choice.get("logprobs") or {}).get("content", ()):
                place["top_logprobs"] = change(place["top_logprobs"])
        return answer

    return {"answering": answering}


def without(key):
    return {"asking": lambda body: {name: x for name, x in body.items() if key not in name}}


def refusing(is_refused):
    return {"asking": lambda body: None if is_refused(body) else body}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({}, 0),
        (refusing(lambda body: isinstance(body.get("prompt"), list)), 0),
        (refusing(lambda body: body.get("top_logprobs", 0) > 5), 0),
        (without("logprobs"), 3),
        (without("logit_bias"), 3),
        (listing(lambda listed: listed[:1]), 3),
        (listing(lambda listed: [one | {"logprob": float("nan")} for one in listed]), 3),
        (listing(lambda listed: [one | {"logprob": None} for one in listed]), 3),
    ],
    ids=[
        "all",
        "chats alone",
        "lists of five",
        "text alone",
        "no bias",
        "one token",
        "nan",
        "null",
    ],
)
def test_another_server_gets_what_its_probabilities_allow(project, right, changes, code):
    with relayed(right, KEY, **changes) as url:
        assert check(project, url) == (code, "unknown" if code else "adapter")
    assert project.receipt("server").verdict == ("fail" if code else "pass")


def test_a_server_that_refuses_unknown_keys_is_checked_too(project, right):
    def strict(body):
        return None if "cache_prompt" in body else body | {"cache_prompt": False}

    with relayed(right, KEY, asking=strict) as url:
        assert check(project, url) == (0, "adapter")


def test_a_hybrid_models_server_lives_on_when_a_client_then_sends_the_same_rows(project, right):
    assert check(project, right) == (0, "adapter")
    rows = {row.id: row for row in read_reference(project / REFERENCE).rows}
    with contextlib.closing(Endpoint(right, KEY, 60)) as client:
        for name in project.receipt("server").server_check.rows:
            body = {"messages": rows[name].prompt.messages, "max_tokens": 3, "temperature": 0}
            assert client.ask("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def test_a_bound_too_wide_to_see_half_the_adapter_passes_nothing(project, right):
    results = project.receipt("export").results
    wide = results["export_check"] | {"bound": 50.0}
    project.reissue("export", results=results | {"export_check": wide})
    assert check(project, right) == (3, "unknown")


def test_full_scores_every_row_and_fails_a_server_that_only_writes_wrongly(project, right):
    assert check(project, right, "--full") == (0, "adapter")
    (served,), (own,) = (project.receipt(x).scoring.scores.values() for x in ("server", "export"))
    assert (served.rows, served.tokens) == (own.rows, own.tokens)
    assert served.perplexity == pytest.approx(own.perplexity, rel=0.01)
    assert project.verify().code == 0

    def garble(answer):
        return answer | {"content": "x"} if "content" in answer else answer

    with relayed(right, KEY, answering=garble, openai_alone=False) as url:
        assert check(project, url, "--full") == (1, "score")


def test_it_needs_no_torch_and_no_file_but_the_receipts_and_the_reference(project, right):
    reference = (project / REFERENCE).read_bytes()
    for folder in ("artifacts", ".dvc/cache"):
        shutil.rmtree(project / folder)
    blocked = "import sys; sys.modules.update(torch=None, transformers=None, gguf=None)"
    script = f"{blocked}; from harness.cli import main; main()"
    command = [sys.executable, "-c", script, "check-server", right]
    absent = project.call(*command, check=False)
    assert (absent.code, f"dvc pull {REFERENCE}" in absent.err) == (3, True)
    project.write(REFERENCE, reference.decode().replace('"stops":[', '"stops":[9,'))
    assert "is not the file that" in project.call(*command, check=False).err
    project.write(REFERENCE, reference.decode())
    assert "it is this adapter" in project.call(*command).out


def test_it_keeps_other_receipts_and_needs_an_export_that_passed(project, right):
    def refusal(*flags):
        done = project.harness("check-server", right, *flags)
        assert (done.code, project.git("status", "--short", "receipts/train.json")) == (2, "")
        return done.err

    assert "give another --name" in refusal("--name=train")
    assert "--export must name" in refusal("--export=train")
    project.reissue("evaluate", results=project.receipt("evaluate").results | {"again": True})
    assert "export again" in refusal()
    project.reissue("export", verdict="fail")
    assert "failed its own check" in refusal()
    (project / "receipts/export.json").unlink()
    assert "export first" in refusal()
