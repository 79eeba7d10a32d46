"""Each rule of a policy: met, unmet, and not to be checked."""

import json

import pytest

from harness.evaluation.metrics import score_head
from harness.evaluation.report import write_predictions
from harness.identity.files import digest_file
from harness.project.layout import PREDICTIONS
from tests.publish.bundles import forge, read_rows, receipts_of, relist

pytestmark = pytest.mark.xdist_group("publish")
OTHER = "f" * 64


def judged(here, folder="bundle", **rules):
    keyed = {} if "signed_by" in rules else {"allow_unsigned": True}
    here.write("rules/policy.yaml", json.dumps(keyed | rules))
    flags = [folder] * bool(folder) or ["--allow-missing"]
    done = here.verify(*flags, "--policy", "rules/policy.yaml")
    assert here.harness("verify", *flags, "--policy", "rules/policy.yaml").code == done.code
    return done.code, {(x["name"], x["why"]) for x in done.json["findings"] if "why" in x}


def _shared(**counts):
    return lambda receipt: receipt.results["shared_rows"].update(test=counts)


def test_a_bundle_that_meets_every_rule_passes(here, project):
    scored = receipts_of(here / "bundle")["evaluate"].scoring
    rules = {
        "gates": ["parity", "repeat", "gdn", "attention/flash", "conv/torch/bf16"],
        "base": scored.base["weights"],
        "test_rows": scored.rows,
        "no_shared_rows": True,
        "min_score": {"ending.accuracy": 0.809524, "ending": {"macro_f1": 0.7}},
        "max_score": {"ending.accuracy": 0.9},
        "committed": True,
    }
    assert judged(here, signed_by=["../stranger.pub", "../owner.pub"], **rules) == (0, set())
    assert judged(project, None, **rules) == (0, set())


@pytest.mark.parametrize(
    ("rules", "code", "found"),
    [
        ({"signed_by": ["../stranger.pub"]}, 1, ("signed_by", "other-key")),
        ({"gates": ["gdn/fla"]}, 1, ("gates", "not-passed")),
        ({"gates": ["gd"]}, 1, ("gates", "not-passed")),
        ({"gates": ["train"]}, 1, ("gates", "not-passed")),
        ({"base": OTHER}, 1, ("base", "other")),
        ({"base": "someone/base"}, 3, ("base", "not-from-the-hub")),
        ({"test_rows": OTHER}, 1, ("test_rows", "other")),
        ({"min_score": {"ending.accuracy": 0.81}}, 1, ("min_score.ending.accuracy", "beyond")),
        ({"max_score": {"ending.accuracy": 0.8}}, 1, ("max_score.ending.accuracy", "beyond")),
        ({"min_score": {"end.accuracy": 0}}, 3, ("min_score.end.accuracy", "no-such-figure")),
    ],
)
def test_a_rule_that_is_not_met_is_a_finding(here, project, rules, code, found):
    assert judged(here, **rules) == (code, {found})
    if "signed_by" not in rules:
        assert judged(project, None, **rules) == (code, {found})


def test_every_unmet_rule_is_listed_and_one_of_them_wins_over_cannot_tell(here):
    code, found = judged(here, base="someone/base", test_rows=OTHER, gates=["mamba2"])
    assert (code, {name for name, _ in found}) == (1, {"base", "test_rows", "gates"})


def test_what_is_unsigned_or_changed_meets_no_rule_about_keys(here, project):
    keys = [str(here / "owner.pub")]
    assert judged(project, None, signed_by=keys) == (1, {("signed_by", "unsigned")})
    here.write("bundle/report.html", "")
    assert judged(here, signed_by=keys) == (1, {("signed_by", "no-evidence")})
    relist(here / "bundle")
    assert judged(here, signed_by=keys) == (1, {("signed_by", "unsigned")})


def test_a_base_on_the_hub_is_known_by_its_name_and_commit(here):
    named = {"base": "someone/base", "revision": "c" * 40}
    forge(here / "bundle", evaluate=lambda receipt: receipt.inputs.config["model"].update(named))
    assert "base_model: someone/base\n" in (here / "bundle/README.md").read_text()
    wanted = ["someone/base", f"someone/base@{'c' * 40}", f"someone/base@{'d' * 40}", "some/base"]
    assert [judged(here, base=name)[0] for name in wanted] == [0, 0, 1, 1]
    here.edit("bundle/README.md", "base_model: someone/base", "base_model: someone/other")
    relist(here / "bundle")
    assert here.verify("bundle").found() == {("card", "base_model")}


def test_a_score_on_nf4_does_not_pass_for_one_on_the_base_that_it_came_from(here):
    base = receipts_of(here / "bundle")["evaluate"].scoring.base["weights"]
    unmet = (1, {("base_format", "other")})
    assert judged(here, base_format="nf4") == unmet
    forge(here / "bundle", evaluate=lambda receipt: receipt.results["base"].update(nf4=OTHER))
    assert judged(here, base=base) == judged(here, base_format="bf16") == unmet
    assert judged(here, base=base, base_format="nf4") == (0, set())


def test_a_branch_says_nothing_of_a_commit(here):
    named = {"base": "someone/base", "revision": "main"}
    forge(here / "bundle", evaluate=lambda receipt: receipt.inputs.config["model"].update(named))
    assert judged(here, base=f"someone/base@{'c' * 40}") == (3, {("base", "no-commit")})


def test_a_metric_of_the_projects_own_is_only_the_receipts_word(here):
    path = here / "bundle/evidence/evaluate/predictions.jsonl"
    write_predictions(path, rows := [row | {"metrics": {"own:f": 1.0}} for row in read_rows(path)])

    def add_metric(receipt):
        metrics = score_head(rows, "ending", metrics=["own:f"]).as_json()["metrics"]
        receipt.results["scores"]["ending"]["metrics"] = metrics
        receipt.outputs[PREDICTIONS]["sha256"] = digest_file(path)

    forge(here / "bundle", evaluate=add_metric)
    assert judged(here, min_score={"ending.accuracy": 0.5}) == (0, set())
    assert judged(here, min_score={"ending.own:f": 0.5})[0] == 3
    assert judged(here, min_score={"ending.own:f": 0.5}, allow_recorded_scores=True)[0] == 0


def _chosen(receipt):
    receipt.results["validation"] = {"chose": True, "rows": OTHER}


def _shared_with_validation(receipt):
    receipt.results["shared_rows"]["test"]["validation"] = 1
    receipt.results["splits"]["validation"]["digest"] = OTHER


@pytest.mark.parametrize(
    ("edits", "code"),
    [
        ({"data": _shared(train=1, validation=0)}, 1),
        ({"data": _shared_with_validation}, 0),
        ({"data": _shared_with_validation, "train": _chosen}, 1),
        ({"train": _chosen}, 3),
        ({"data": _shared()}, 3),
        ({"data": lambda receipt: receipt.results["splits"].pop("test")}, 3),
    ],
)
def test_shared_rows_count_if_they_trained_or_chose_the_adapter(here, edits, code):
    forge(here / "bundle", **edits)
    assert (here.verify("bundle").code, judged(here, no_shared_rows=True)[0]) == (0, code)


def test_a_generic_model_meets_no_rule_about_kernel_gates(here):
    forge(here / "bundle", train=lambda receipt: receipt.results.update(family="generic"))
    for name in ("parity", "gdn", "attention/flash/fp32"):
        assert judged(here, gates=[name]) == (1, {("gates", "generic")})
    assert judged(here, gates=["save-load"]) == (0, set())


def test_a_gate_that_passed_with_other_packages_does_not_count(here):
    def upgrade(receipt):
        receipt.inputs.runtime["packages"]["torch"]["sha256"] = OTHER

    forge(here / "bundle", repeat=upgrade)
    assert [judged(here, gates=[name])[0] for name in ("parity", "repeat")] == [0, 1]


def test_code_that_no_commit_holds_and_scores_without_predictions_do_not_pass(project):
    project.git("checkout", "-q", "--orphan", "new")
    project.git("rm", "-q", "--cached", "stages/train.py")
    project.git("commit", "-q", "-m", "All but one script")
    assert project.harness("bundle", "--allow-missing", "--no-predictions", "-o", "out").code == 0
    assert judged(project, "out", committed=True) == (1, {("committed", "uncommitted")})
    least = {"min_score": {"ending.accuracy": 0.5}}
    assert judged(project, "out", **least) == (3, {("min_score.ending.accuracy", "not-recomputed")})
    assert judged(project, "out", allow_recorded_scores=True, **least) == (0, set())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rule"),
        ("allow_unsigned: true", "has no rule"),
        ("{allow_unsigned: true, committed: false}", "has no rule"),
        ("committed: true", "allow_unsigned: true"),
        ("{signed_by: [owner.pub], allow_unsigned: true}", "both signed_by and allow_unsigned"),
        ("{signed_by: [], committed: true}", "signed_by is empty"),
        ("signed_by: [owner.pub]\ngates:", "gates is empty"),
        ("signed_by: [~nobody-at-all/key.pub]", "cannot read"),
        ('signed_by: ["a\\0b"]', "names that are not empty"),
        ("{signed_by: [owner.pub], min_score: {a.b: 1, a: {b: 0}}}", "bounds a figure twice"),
        ("{signed_by: [owner.pub], comitted: true}", "did you mean committed?"),
        ("{signed_by: [owner.pub], committed: 'no'}", "expected true or false"),
        ("{signed_by: [owner.pub], gates: ['']}", "names that are not empty"),
        ("{signed_by: [owner.pub], base: d6db48ab}", "all 64 digits"),
        ("{signed_by: [owner.pub], min_score: 0.9}", "names its figures"),
        ("{signed_by: [owner.pub], min_score: {a.accuracy: 90}}", "from 0 to 1"),
        ("{signed_by: [owner.pub], min_score: {a.accuracy: .nan}}", "must be a number"),
        ("{signed_by: [owner.pub], min_score: {a.accuracy: false}}", "must be a number"),
        ("{signed_by: [owner.pub], min_score: {a.perplexity: 2}}", "bound it in max_score"),
        ("signed_by: [owner.pub]\nbase: a/b\nbase: a/c", "duplicate key"),
    ],
)
def test_a_policy_that_would_ask_for_nothing_or_is_unclear_is_an_error(here, text, message):
    here.write("policy.yaml", text)
    done = here.harness("verify", "bundle", "--policy", "policy.yaml")
    assert (done.code, message in done.err) == (2, True), done.err
