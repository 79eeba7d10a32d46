"""`peft` and `merged` exports, as transformers and PEFT load them."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from harness.errors import UsageError
from harness.evaluation.reference import Place, ReferenceRow, Token
from harness.export.loaded import load_export
from harness.export.scoring import measure
from harness.kernels.packages import pytorch_alone
from tests.export.sources import ROW, adapt, contents, distance, write
from tests.models.checkpoints import BUILDERS, store, write_checkpoint
from tests.models.published import PUBLISHED, write_published

pytestmark = pytest.mark.filterwarnings("ignore")
FORMATS = ("peft", "merged")
EXPERTS = ["q_proj", "experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


def as_loaded(source, folder):
    with load_export(source, folder, {}, "cpu", 1) as export:
        export.model.float()
        return export.next_tokens(ROW)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    ("name", "targets"),
    [(name, None) for name in ("wrapper", "qwen", "llama", "gpt2", *PUBLISHED)]
    + [("qwen3-30b-a3b", EXPERTS), ("qwen3.5-35b-a3b", EXPERTS)],
)
def test_each_family_gives_the_adapters_probabilities_and_not_the_bases(base, name, targets):
    (write_checkpoint if name in BUILDERS else write_published)(base, name)
    _, unadapted = adapt(base, std=0.0, targets=targets)
    source, adapted = adapt(base, std=0.2, targets=targets)
    for form in FORMATS:
        listed = as_loaded(source, write(source, base.with_name(form), form))
        assert distance(listed, adapted) < 0.15 * distance(listed, unadapted), form


def test_peft_has_the_keys_that_vllm_maps_and_the_template_and_stop_tokens(base):
    write_checkpoint(base, "wrapper")
    source, _ = adapt(base, template="{% for m in messages %}{{ m.content }}</turn>{% endfor %}")
    folder = write(source, base.with_name("out"), "peft")
    assert all(k.startswith("base_model.model.model.language_model.") for k in tensors_in(folder))
    assert hf.AutoTokenizer.from_pretrained(folder).chat_template == source.format.chat_template
    assert hf.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 0]


def test_merged_changes_the_adapted_tensors_alone_and_carries_the_rest_over(base, monkeypatch):
    monkeypatch.setattr("harness.export.merged._BLOCK", 100)
    stored = write_checkpoint(base, "wrapper", shards=3)
    source, _ = adapt(base, targets=["q_proj"])
    merged = tensors_in(write(source, base.with_name("out"), "merged"))
    assert {"mtp.fc.weight", "model.visual.pos_embed.weight"} < merged.keys() == stored.keys()
    assert {k: v.dtype for k, v in merged.items()} == {k: v.dtype for k, v in stored.items()}
    (changed,) = (key for key in stored if not torch.equal(merged[key], stored[key]))
    (delta,) = source.deltas.values()
    exact = stored[changed].double() + delta.scale * delta.b.double() @ delta.a.double()
    assert torch.equal(merged[changed], exact.bfloat16())


@pytest.mark.parametrize("form", FORMATS)
def test_the_same_inputs_give_the_same_bytes_and_another_adapter_does_not(base, form):
    write_checkpoint(base, "wrapper")
    one, two = (contents(write(adapt(base)[0], base.with_name(x), form)) for x in "12")
    assert one == two != contents(write(adapt(base, std=0.1)[0], base.with_name("3"), form))
    assert not any(str(base.parent).encode() in content for content in one.values())


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["llama", "wrapper", "gpt2"])
def test_a_classifier_is_seq_cls_and_its_readme_gives_its_label(base, name, form):
    write_checkpoint(base, name)
    source, logprobs = adapt(base, heads=["kind"])
    folder = write(source, base.with_name("out"), form)
    (lines,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    with contextlib.chdir(folder), pytorch_alone(), torch.no_grad():
        exec(lines.replace("path/to/the/base", str(base)), names)
        logits = names["model"].float()(input_ids=torch.tensor([ROW])).logits[0]
    assert torch.allclose(logits.log_softmax(0), logprobs, atol=0.1)
    assert list(names["model"].config.id2label.values()) == source.labels == ["=1+1", "no", "yes"]
    assert names["tokens"] + names["suffix"] == source.format.tokenizer.encode("Your text is")
    assert names["answer"] in source.labels
    if form == "peft":
        assert json.loads((folder / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"


@pytest.mark.parametrize("form", FORMATS)
def test_two_heads_are_refused_by_name(base, form):
    write_checkpoint(base, "llama")
    with pytest.raises(UsageError, match=f"{form} cannot hold this model: it has the heads a, b"):
        write(adapt(base, heads=["a", "b"])[0], base.with_name("out"), form)


def test_an_export_that_lost_the_delta_has_a_fault_whatever_its_score():
    place = Place(1, [Token(7, -1.0, [])], [Token(7, -1.2, [])], [])
    for logprob, is_lost in ((-1.05, False), (-1.15, True)):
        model = SimpleNamespace(next_tokens=lambda _, logprob=logprob: {7: logprob})
        _, fault = measure(model, [ReferenceRow("r", [1, 7], [place])])
        assert bool(fault) == is_lost


def test_a_refusal_leaves_the_last_export_and_no_draft(base):
    stored = write_checkpoint(base, "llama")
    source, _ = adapt(base)
    before = contents(folder := write(source, base.with_name("out"), "merged"))
    key = "model.layers.1.self_attn.q_proj.weight"
    store(base, stored | {key: torch.full_like(stored[key], torch.inf)}, 2)
    with pytest.raises(UsageError, match=f"{key} overflows"):
        write(source, folder, "merged")
    assert contents(folder) == before
    assert {path.name for path in base.parent.iterdir()} == {"base", "adapter", "out"}


def test_an_export_replaces_an_export_and_never_a_file_of_the_users(base):
    write_checkpoint(base, "llama")
    source, _ = adapt(base)
    folder = write(source, base.with_name("out"), "merged")
    fresh = contents(write(source, base.with_name("fresh"), "peft"))
    assert contents(write(source, folder, "peft")) == fresh
    (folder / "notes.txt").write_text("mine")
    (theirs := base.with_name("theirs")).mkdir()
    (theirs / "export.json").write_text('{"files": ["notes.txt"]}')
    (theirs / "notes.txt").write_text("mine")
    for taken in (folder, base, theirs):
        before = contents(taken)
        with pytest.raises(UsageError, match="which no export wrote"):
            write(source, taken, "merged")
        assert contents(taken) == before
