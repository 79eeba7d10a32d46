"""The real lm-evaluation-harness, on local tasks and a tiny Qwen3.5."""

import json
import sys
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from harness.errors import HarnessError, UsageError
from tests.adapters.zoo import edit_tensors
from tests.evaluation.bench import ROWS, lay_out, torch_settings_kept

# `make test` installs it here, off the path of the stages.
sys.path.append(sysconfig.get_path("purelib", vars={"base": f"{sys.prefix}/lm-eval"}))
pytestmark = [pytest.mark.xdist_group("lm-eval"), pytest.mark.filterwarnings("ignore")]

TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "documents.jsonl"}},
    "test_split": "test",
    "doc_to_text": "text",
}
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": [*"012"], "doc_to_target": "gold"},
    "say": {"doc_to_target": "{{gold}}", "generation_kwargs": {"until": ["."], "max_gen_toks": 3}},
}
COMMAND = ["lm-eval", "--base=base", "--adapter=adapter", "--include-path=tasks", "--threads=1"]


@pytest.fixture
def project(bare, monkeypatch, tmp_path_factory):
    assert find_spec("lm_eval"), "run `make test`, which installs lm-eval"
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.getbasetemp() / "datasets"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    # For a report that we leave out, it asks pip and the system for seconds on end.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.chdir(bare.root)
    lay_out(bare.root, "qwen")
    bare.edit("base/tokenizer_config.json", '"pad_token"', '"eos_token": "<pad>", "pad_token"')
    documents = (json.dumps({"text": text, "gold": int(gold)}) + "\n" for text, gold in ROWS[:6])
    bare.write("documents.jsonl", "".join(documents))
    for name, task in TASKS.items():
        bare.write(f"tasks/{name}.yaml", json.dumps({"task": name} | TASK | task))
    with torch_settings_kept():
        yield bare


def manager():
    return import_module("lm_eval.tasks").TaskManager(include_path="tasks", include_defaults=False)


def plain_lm_eval(**options):
    """The log-likelihood of every choice, from lm-eval's own back end."""
    model = import_module("lm_eval.models.huggingface").HFLM(
        "base", device="cpu", batch_size=8, softmax_dtype="float32", **options
    )
    results = import_module("lm_eval").evaluate(model, manager().load(["pick"]))
    return likelihoods(results["samples"]["pick"])


def likelihoods(samples):
    return torch.tensor([[value for value, _ in row["filtered_resps"]] for row in samples])


def test_the_receipt_names_what_ran_and_what_was_asked(project):
    def score():
        done = project.harness(*COMMAND, "--tasks=pick,say", "--json")
        assert done.code == 0, done.err
        return done.json, project.receipt("lm-eval")

    report, first = score()
    assert report["adapter"] == project.harness("id", "adapter", "--json").json["adapter"]
    assert report["base"]["loaded"] == project.harness("id", "base", "--json").json["weights"]
    assert {"pick.acc,none", "say.exact_match,none"} <= report["metrics"].keys()
    factors = load_file(project / "adapter/adapter_model.safetensors")
    assert report["delta"]["layers"] == len(factors) // 2
    assert project.harness("verify").code == 0
    [trace] = project.harness("audit", "receipts/lm-eval.json", "--json").json["traces"]
    assert (trace["adapter"], trace["adapter_observed"]) == (report["adapter"], True)

    lines = (project / "artifacts/lm-eval/samples.jsonl").read_text().splitlines()
    ours = likelihoods(row for row in map(json.loads, lines) if row["task"] == "pick")
    from_peft, from_base = (ours - plain_lm_eval(peft="adapter"), ours - plain_lm_eval())
    assert from_peft.abs().max() < 0.1 * from_base.abs().max()

    assert score()[1].id == first.id
    project.edit("documents.jsonl", '"gold"', '"note": 1, "gold"')
    project.edit("tasks/say.yaml", '"max_gen_toks": 3', '"max_gen_toks": 2')
    assert ("artifact", "tasks/say.yaml") in project.harness("verify", "--json").found()
    before, after = first.inputs.artifacts, score()[1].inputs.artifacts
    assert [
        [part for part in ("definition", "documents", "prompts") if old[part] != new[part]]
        for old, new in ((before[name], after[name]) for name in ("task pick", "task say"))
    ] == [["documents"], ["definition", "documents", "prompts"]]


def test_an_adapter_that_plain_lm_eval_scores_as_the_base_is_refused(project):
    assert project.harness(*COMMAND, "--tasks=pick").code == 0
    last = project.receipt("lm-eval")
    assert ("outside", "adapter") not in project.verify().found("remarks")
    edit_tensors(project / "adapter", lambda old: {f"_orig_mod.{k}": v for k, v in old.items()})
    assert project.verify().found() == {("artifact", "adapter/adapter_model.safetensors")}
    assert torch.equal(plain_lm_eval(peft="adapter"), plain_lm_eval())
    refused = project.harness(*COMMAND, "--tasks=pick")
    assert (refused.code, "adapter refused" in refused.err) == (1, True)
    assert project.receipt("lm-eval") == last


def test_a_wrapped_evaluator_only_declares_its_adapter(project):
    project.write("score.py", """open("r.json", "w").write('{"results": {"t": {"acc": 1}}}')""")
    project.harness("run", "--input=adapter", "--metrics=r.json", "--", "python", "score.py")
    assert "declared as an input, not observed" in project.harness("audit", "receipts/run.json").out


def test_the_back_end_gives_no_results_that_are_not_the_adapters(project):
    simple_evaluate = import_module("lm_eval").simple_evaluate
    back_end = import_module("harness.integrations.lm_eval_model").AdaptedLM

    def score(model, **options):
        return simple_evaluate(model, tasks=["pick"], task_manager=manager(), limit=1, **options)

    by_name = score("harness", model_args="pretrained=base,peft=adapter")
    model = back_end(Path("base"), Path("adapter"))
    assert by_name["config"]["harness"]["adapter"] == model.installed.digest
    with pytest.raises(HarnessError, match="no adapted layer ran"):
        model.observed()
    with pytest.raises(UsageError, match="use_cache"):
        score(model, use_cache="answers")
    model.tokenizer.chat_template = "{{ messages[0].content }} w1 "
    score(model, apply_chat_template=True)
    model.installed.note.format["chat_template"] = "0" * 64
    with pytest.raises(HarnessError, match="trained with the chat template"):
        score(model, apply_chat_template=True)
    model.model.lm_head.weight.data.mul_(2)
    with pytest.raises(HarnessError, match="changed after the adapter was installed"):
        score(model)
    model.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(HarnessError, match="not finite"):
        score(model)
