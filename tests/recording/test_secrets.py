"""Secrets stay out of a receipt, settings stay in, and what is hidden is said."""

from pathlib import Path

import pytest

from harness.project.dvc_yaml import Project
from harness.receipts.redaction import describe_command, redact


def described(words):
    return describe_command(["tool", *words], Project(Path("/project")))[1:]


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        (["-H", "X-API-Key: s3c"], ["-H", "X-API-Key: #"]),
        (["--header=Authorization: Basic s3c=="], ["--header=Authorization: #"]),
        (["-H", "Cookie: a=s3c; b=s3c"], ["-H", "Cookie: #"]),
        (["-c", "curl -H 'Authorization: Token s3c' -v"], ["-c", "curl -H 'Authorization: #' -v"]),
        (["{'api_key': 's3c', 'n': 1}"], ["{'api_key': #, 'n': 1}"]),
        (['{"a": {"hubToken": "s\\"3c"}, "n": 1}'], ['{"a": {"hubToken": #}, "n": 1}']),
        (['{\\"password\\": \\"s3c\\"}'], ['{\\"password\\": #}']),
        (['{"api_keys": ["s3c", "s4c"]}'], ['{"api_keys": #}']),
        (["--password=a,b&c d=s3c"], ["--password=#"]),
        (["PASSWORD=a s3c"], ["PASSWORD=#"]),
        (["-c", "HF_TOKEN=a,s3c python x"], ["-c", "HF_TOKEN=# python x"]),
        (["token=a,s3c,model=m"], ["token=#,model=m"]),
        (["https://h/a?sig=s3c&n=1"], ["https://h/a?sig=#&n=1"]),
        (["db://me:p@s3c@h/x"], ["db://#@h/x"]),
        (["db://me:s3c/1@h/x"], ["db://#@h/x"]),
        (["--api-keys", "s3c", "s4c", "--n", "1"], ["--api-keys", "#", "#", "--n", "1"]),
        (["--dataset_token", "s3c", "--id_token=s3c"], ["--dataset_token", "#", "--id_token=#"]),
        (
            ["--text_key", "s3c" * 8, "a,eos_token=" + "s3c" * 8],
            ["--text_key", "#", "a,eos_token=#"],
        ),
        (["--pass", "s3c", "rows"], ["--pass", "#", "rows"]),
        (["--mistral_key", "s3c"], ["--mistral_key", "#"]),
        (["--wandb.token", "s3c"], ["--wandb.token", "#"]),
        (["-u", "me:s3c"], ["-u", "#"]),
        (["-c", "wandb login s3c && run"], ["-c", "wandb login # && run"]),
    ],
)
def test_a_secret_is_hidden_and_what_follows_it_is_not(given, recorded):
    assert described(given) == [word.replace("#", "<redacted>") for word in recorded]


@pytest.mark.parametrize(
    "words",
    [
        ["--eos_token", "END"],
        ["--pad-token=[PAD]"],
        ["--sentinel_token", "<extra>"],
        ["--eos_token_id", "151645"],
        ["--text_key", "sentence1"],
        ["--prompt", "Answer key: A or B"],
        ["--pass_threshold", "0.5", "--pass", "1,10"],
        ["--num_key_value_heads", "4096"],
        ["--linear_key_head_dim=1024"],
        ["--pass_at_k", "1000"],
        ["--use_auth_token", "true"],
        ["--token_budget", "20000"],
        ["-u", "train.py"],
        ['{"stopToken": "END", "label_key": "y"}'],
        ["git+https://example.invalid/a/b@v1", "http://localhost:8000/v1"],
    ],
    ids=str,
)
def test_a_setting_stays(words):
    assert described(words) == words


def test_in_results_a_secret_goes_by_its_key_and_a_users_word_is_no_secret(monkeypatch):
    monkeypatch.setenv("EOS_TOKEN", "the_end")
    kept = {"stop": "the_end", "auth": "0" * 64, "signature": "nrefs:1|tok:13a", "pass": "yes"}
    assert redact(kept) == kept
    hidden = redact({"args": {"hub_token": "abcd1234", "password": "open"}})
    assert set(hidden["args"].values()) == {"<redacted>"}


@pytest.mark.parametrize(
    ("flag", "values", "kind"),
    [
        ("--eos_token", ["a", "b"], "command"),
        ("--api_key", ["a", "b"], "unexplained"),
        ("--data", ["/one/rows", "/two/rows"], "unexplained"),
        ("--data", ["rows", "rows"], "nondeterministic"),
    ],
)
def test_diff_blames_nondeterminism_only_when_nothing_is_hidden(bare, flag, values, kind):
    bare.git("init", "-q")
    for value in values:
        bare.commit()
        done = bare.harness("run", "--output", "o", "--", "sh", "-c", "echo $$ >o", flag, value)
        assert ("hides or shortens" in done.err) == (kind == "unexplained")
    assert {found for found, _ in bare.harness("diff", "--json").found()} == {kind, "output"}
    shown = bare.harness("diff", "--markdown").out + bare.harness("audit", "receipts/run.json").out
    assert ("same inputs" in shown.lower()) == (kind == "nondeterministic")


def test_two_runs_that_look_alike_are_said_to_hide_something(bare):
    bare.git("init", "-q")
    for key in ("a", "b"):
        bare.commit()
        bare.harness("run", "--", "true", "--api_key", key)
    diff = bare.harness("diff", "--json")
    assert (diff.code, diff.only("hidden", "remarks")["found"]) == (0, ["--api_key <redacted>"])


def test_a_secret_in_the_params_is_warned_of(toy):
    toy.edit("params.yaml", "bound: 0.5", "bound: 0.5\n  api_key: s3c")
    said = toy.dvc("repro", "-s", "gate").err
    assert ("'gate.api_key' may hold a secret" in said, "s3c" in said) == (True, False)
