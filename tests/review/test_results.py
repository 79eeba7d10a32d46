"""Validation scores, completions, and a training that was resumed on another runtime."""

import json

import pytest
from attrs import evolve
from safetensors.numpy import load_file, save_file

from harness.evaluation.metrics import score_head
from harness.identity.artifacts import identify
from harness.project.dvc_yaml import Project
from harness.receipts.store import keep_receipt
from tests.toy.project import ADAPTER, PREDICTIONS, WEIGHTS

SCORE = "receipts/evaluate.json"


def test_audit_shows_validation_beside_test_and_the_rows_to_be_wary_of(job):
    shown = job.harness("audit", SCORE).out
    assert "score        size accuracy 90.0%" in shown
    assert "validation   size accuracy 80.0%" in shown
    assert "data: 3 rows in two splits (test.train)" in shown
    assert "train: 2 rows cut short" in shown
    assert "validation.train" not in shown
    assert "size 90.0% (validation 80.0%)" in job.harness("audit").out


@pytest.mark.parametrize(
    ("key", "finding"),
    [
        ("accuracy", ("score", "validation.scores.size.accuracy")),
        ("accuracy", ("metrics", "artifacts/evaluate/metrics.json:size.validation_accuracy")),
        ("identity", ("identity", "validation.scores.size.identity")),
    ],
)
def test_a_test_score_cannot_pass_for_the_validation_score(job, key, finding):
    results = job.receipt("evaluate").results
    results["validation"]["scores"]["size"][key] = results["scores"]["size"][key]
    job.reissue("evaluate", results=results)
    assert finding in job.verify().found()
    assert job.harness("audit", SCORE).code == 1


def test_diff_pairs_the_validation_rows_too(job):
    job.edit("params.yaml", "seed: 0\n", "seed: 1\n")
    job.stage("train")
    job.stage("evaluate")
    assert "validation.size accuracy 80.0% → 90.0%   (1 of 10 rows" in job.harness("diff").out


def score_completions(job, nll, **claims):
    row = {"label": {"completion": "a"}, "tokens": 2, "nll": nll, "base_nll": 4.0}
    rows = [row | {"id": text, "predicted": {"completion": text}} for text in "ab"]
    job.write(PREDICTIONS, "".join(json.dumps(row) + "\n" for row in rows))
    scores = {"completion": score_head(rows, "completion").as_json() | claims}
    results = {"scores": scores, "format": {"loss_mask": "completion"}}
    job.reissue("evaluate", outputs={PREDICTIONS: identify(job / PREDICTIONS)}, results=results)


def test_a_completion_is_worded_as_exact_match_and_perplexity_and_worked_out_again(job):
    score_completions(job, 2.0)
    audit = job.harness("audit", SCORE)
    assert (audit.code, "accuracy" in audit.out) == (0, False)
    assert "completion exact match 50.0%" in audit.out
    assert "perplexity 2.718, without the delta 7.389" in audit.out
    assert "loss_mask completion" in audit.out
    job.commit()
    score_completions(job, 1.0)
    assert "perplexity 2.718 → 1.649, exact match 50.0% → 50.0%" in job.harness("diff").out
    score_completions(job, 1.0, perplexity=1.1)
    assert ("score", "scores.completion.perplexity") in job.verify().found()


def resume(job, verdict="pass", threads=8, link="a"):
    """As if steps 1 to 5 had run on eight threads. Gives that runtime's gate."""
    gate, train = job.receipt("gate"), job.receipt("train")
    here = train.inputs.runtime
    inputs = evolve(gate.inputs, runtime=here | {"threads": threads})
    keep_receipt(Project(job.root), earlier := evolve(gate, inputs=inputs, verdict=verdict))
    segments = [
        {"first": 1, "last": 5, "runtime": here | {"threads": 8}, "gates": {"gate": earlier.id}},
        {"first": 6, "last": 9, "runtime": here, "gates": {"gate": gate.id}},
    ]
    checkpoint = {"checkpoint": {"sha256": "0" * 64, "outside": True}}
    train = job.reissue(
        "train",
        inputs={"artifacts": train.inputs.artifacts | checkpoint},
        results={"stretches": segments, "repeatable": False, "chain": link},
    )
    upstream = job.receipt("evaluate").inputs.upstream | {"train": train.id}
    job.reissue("evaluate", inputs={"upstream": upstream})
    return earlier


def test_each_segment_is_listed_and_its_gates_have_to_be_there(job):
    earlier = resume(job)
    assert (job.verify().code, job.verify().found("remarks")) == (0, {("resumed", "stretches")})
    lines = job.harness("audit", SCORE).out.splitlines()
    for steps, text in (("1 to 5", "threads 8"), ("1 to 5", earlier.id[:8]), ("6 to 9", "1 pass")):
        assert any(f"steps {steps}: " in line and text in line for line in lines)
    (job / f"receipts/kept/{earlier.id}.json").unlink()
    assert job.verify().found() == {("stretch", "gate")}
    assert job.harness("audit", SCORE).code == 3


@pytest.mark.parametrize("fault", [{"verdict": "fail"}, {"threads": 4}])
def test_a_segments_gate_must_have_passed_on_its_runtime(job, fault):
    resume(job, **fault)
    assert job.verify().found() == {("stretch", "gate")}
    assert job.harness("audit", SCORE).code == 1


def test_a_resumed_run_is_called_neither_the_same_nor_nondeterministic(job):
    resume(job)
    job.commit()
    assert job.harness("replay", "train", "--json").found() == {("unrepeatable", "stretches")}
    assert job.harness("replay", "train").code == 3
    resume(job, link="b")
    result = job.harness("diff", "--json")
    assert result.json["same"] == ["data", "gate"]
    assert {f["kind"] for f in result.json["findings"] if f["stage"] == "train"} == {"result"}
    assert "resumed on another runtime" in job.harness("diff").out
    assert "SAME INPUTS" not in job.harness("audit", "receipts/train.json").out


def test_under_harness_run_an_adapter_is_only_declared(job, empty_python):
    command = ("sh", "-c", "echo '{\"acc\": 1}' > out.json")
    job.harness("run", "--input", ADAPTER, "--metrics", "out.json", "--", *command)
    assert "declared as an input, not observed" in job.harness("audit", "receipts/run.json").out
    marked = [line for line in job.harness("audit").out.splitlines() if "(declared)" in line]
    assert [" run " in line for line in marked] == [True]


@pytest.mark.parametrize(
    ("config", "metadata", "code", "warned"),
    [
        ('{"r": 1, "peft_version": "9"}', None, 0, False),
        ('{"r": 1}', {"format": "pt"}, 1, False),
        ('{"r": 2}', None, 1, True),
    ],
)
def test_a_rerun_is_judged_on_its_tensors_and_its_configs_maths(
    job, config, metadata, code, warned
):
    if metadata:
        save_file(load_file(job / WEIGHTS), job / WEIGHTS, metadata)
    job.write(f"{ADAPTER}/adapter_config.json", config)
    outputs = {name: identify(job / name) for name in job.receipt("train").outputs}
    job.reissue("train", outputs=outputs)
    result = job.harness("diff")
    assert (result.code, "SAME INPUTS" in result.out) == (code, warned)
