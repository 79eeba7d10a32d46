"""No figure in a result file changes unseen, and what is left out is listed."""

import json
import sys

import pytest


def score(project, values, *flags):
    project.write("next", json.dumps(values))
    done = project.harness("run", "--metrics", "m.json", *flags, "--", "cp", "next", "m.json")
    assert done.code == 0, done.err
    return done


def difference(project, old, new, *flags):
    project.git("init", "-q")
    score(project, old, *flags)
    project.commit()
    score(project, new, *flags)
    assert project.verify().code == 0
    return project.harness("diff", "--json")


@pytest.mark.parametrize(
    ("shape", "key"),
    [
        (lambda n: {"f1": [0.5, n]}, "f1.1"),
        (lambda n: {"history": [{"loss": n}]}, "history.0.loss"),
        (lambda n: [{"loss": n}], "0.loss"),
        (lambda n: {"DATE": {"f1": n}}, "DATE.f1"),
        (lambda n: {"date": n}, "date"),
        (lambda n: {"time_to_first_error": n}, "time_to_first_error"),
        (lambda n: {"results": {"acc": 1}, "macro": n}, "macro"),
        (lambda n: {"results": {"acc": 1}, "acc": n}, "acc'"),
        (lambda n: {"a.b": n, "a": {"b": 1}}, "a.b"),
        (lambda n: {"pass@1": f"{n}%"}, "pass@1"),
        (lambda n: {"bleu": f"{n} ± 0.3"}, "bleu"),
        (lambda n: {"passed": n > 1}, "passed"),
        (lambda n: {"each": [1] * 5000 + [n]}, "each"),
    ],
)
def test_a_changed_figure_shows_wherever_it_lies(bare, shape, key):
    assert ("result", f"metrics.{key}") in difference(bare, shape(1), shape(2)).found()


@pytest.mark.parametrize(
    ("shape", "left_out", "flags"),
    [
        (lambda n: {"eval_runtime": n, "train_steps_per_second": n}, 2, []),
        (lambda n: {"log": [{"eval_dev_runtime": n}] * 3}, ["log.*.eval_dev_runtime"], []),
        (lambda n: {"results": {"a": 1}, "n-shot": {}, "date": n, "config": {"seed": n}}, 3, []),
        (lambda n: {"host": f"node{n}", "at": f"2030-01-0{n} 10:00:00"}, ["host", "at"], []),
        (lambda n: {"elapsed": {"all": n}}, ["elapsed"], ["--ignore-metric", "elapsed"]),
    ],
)
def test_timings_and_text_are_no_difference_and_are_listed(bare, shape, left_out, flags):
    diff = difference(bare, {"acc": 1} | shape(1), {"acc": 1} | shape(2), *flags)
    listed = diff.only("unread-metrics", "remarks")["found"]
    assert (diff.code, len(listed) if isinstance(left_out, int) else listed) == (0, left_out)
    assert repr(listed[0]) in score(bare, {"acc": 1} | shape(3), *flags).err
    assert listed[0] in bare.harness("audit", "receipts/run.json").out


STAGE = """\
stages:
  fit:
    cmd: {python} fit.py
    deps: [fit.py]
    outs:
      - receipts/fit.json: {{cache: false, persist: true}}
    metrics:
      - m.json: {{cache: false}}
"""


@pytest.mark.parametrize(
    ("text", "report", "shown"),
    [
        ('{"accuracy": 0.575}', "", "accuracy 0.575"),
        ("{}", "accuracy=0.575", "accuracy 0.575"),
        ("{}", "scores={'f1': 0.575}", "scores.f1 0.575"),
        ("{}", "scores={'ner': {'f1': [0.575]}}", "scores.ner.f1.0 0.575"),
        ("{}", "metrics=[0.575]", "metrics.0 0.575"),
    ],
)
def test_a_score_of_a_users_stage_shows_in_the_audit(bare, monkeypatch, text, report, shown):
    bare.write("dvc.yaml", STAGE.format(python=sys.executable))
    script = "import harness\nwith harness.stage(packages=[]) as run:\n"
    bare.write("fit.py", f"{script}    run.output('m.json').write_text({text!r})\n")
    bare.edit("fit.py", "    run.", f"    run.report({report})\n    run.")
    monkeypatch.setenv("DVC_STAGE", "fit")
    bare.call(sys.executable, "fit.py")
    for target in ([], ["m.json"], ["receipts/fit.json"]):
        assert shown in bare.harness("audit", *target).out


def test_a_declared_metrics_file_that_is_not_read_is_named(bare, monkeypatch):
    bare.write("dvc.yaml", STAGE.format(python="x").replace("m.json", "m.csv"))
    bare.write("fit.py", "open('m.csv', 'w').write('f1\\n0.5\\n')")
    monkeypatch.setenv("DVC_STAGE", "fit")
    assert "'m.csv'" in bare.harness("run", "--", "python", "fit.py").err
    assert bare.verify().only("unread-metrics", "remarks")["found"] == ["m.csv"]
