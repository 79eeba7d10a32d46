"""The model gates run with the targets and the kind of optimizer that will train, and say so."""

import shlex

import pytest
from attrs import evolve

from harness.config import Runtime
from harness.errors import HarnessError, UsageError
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import Outcome, plan
from harness.gates.engine.report import Figure, Report
from harness.gates.engine.results import check_command, summarise
from harness.gates.require import GATE_STAGES
from harness.gates.require_training import require_gated_training
from harness.receipts.receipt import Inputs, Receipt
from harness.standalone import check
from harness.training.config import GatedTraining
from tests.evaluation.bench import torch_settings_kept
from tests.release.surface import harness

CONTROLS = GatedTraining(("mlp.up_proj", "q_proj"), rslora=True, decays=True, clips=False)
PASSED = Outcome(Report([Figure("x", "error", 0, 1)]))


def receipts(training, gates="model"):
    jobs = plan("parity", Bench(Runtime(), training=training), [gates], ["torch"])
    results = summarise(dict.fromkeys(jobs, PASSED), ["torch"], "").as_json()
    return {stage: Receipt(stage, "pass", Inputs(), {}, results) for stage in GATE_STAGES}


@pytest.mark.parametrize(
    ("other", "param"),
    [
        ({"targets": ("q_proj",)}, "targets"),
        ({"targets": None}, "targets"),
        ({"rslora": False}, "rslora"),
        ({"decays": False}, "weight_decay"),
        ({"clips": True}, "max_grad_norm"),
    ],
)
def test_only_the_training_that_was_gated_is_cleared(other, param):
    require_gated_training(receipts(CONTROLS), CONTROLS)
    with pytest.raises(HarnessError, match=f"parity did not gate this train.{param}"):
        require_gated_training(receipts(CONTROLS), evolve(CONTROLS, **other))
    mixed = receipts(CONTROLS) | {"repeat": receipts(evolve(CONTROLS, **other))["repeat"]}
    with pytest.raises(HarnessError, match="repeat did not gate"):
        require_gated_training(mixed, CONTROLS)


def test_graphs_that_no_gate_ran_are_refused():
    graphs = GatedTraining(graphs=True)
    with pytest.raises(HarnessError, match=r"parity did not gate this train\.graphs"):
        require_gated_training(receipts(graphs), graphs)


def test_a_receipt_that_names_no_training_covers_the_defaults_alone():
    silent = receipts(CONTROLS, "conv")
    assert "training" not in silent["parity"].results
    require_gated_training(silent, GatedTraining())
    with pytest.raises(HarnessError, match="rslora: false, and not true"):
        require_gated_training(silent, GatedTraining(rslora=True))


@pytest.mark.slow
@pytest.mark.parametrize("training", [GatedTraining(), CONTROLS])
def test_the_command_of_a_failed_gate_sets_up_the_same_training(training, tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(check, "run_jobs", lambda jobs: ran.extend(jobs) or {jobs[0]: PASSED})
    words = shlex.split(check_command(Runtime(), 0, training))
    with torch_settings_kept():
        code, _ = harness(tmp_path, *words[1:], "--case", "parity/training/torch/fp32/two-steps")
    assert (code, [job.variant.bench.training for job in ran]) == (0, [training])


@pytest.mark.slow
def test_a_misspelt_target_is_refused_before_any_gate_runs(monkeypatch):
    monkeypatch.delattr(check, "run_jobs")
    request = check.Request(Runtime(), training=GatedTraining(("q_proj", "v_prj")))
    with torch_settings_kept(), pytest.raises(UsageError, match=r"'v_prj' matches no .*v_proj\]"):
        check.check(request, receipt=False)
