"""What training saves loads right elsewhere, or fails loudly: with transformers and PEFT alone."""

import json
import os
import re
import stat
from pathlib import Path

import peft
import pytest
import transformers as hf

from harness.adapters.folder import read_adapter
from harness.data.tokens import identify_tokenizer, load_tokenizer, train_tokenizer
from harness.errors import UsageError
from harness.identity.adapter import digest_adapter, read_note
from harness.identity.base import identify_base
from harness.models.families.qwen3_5 import build_tiny, save_tiny
from harness.models.shapes import Shapes
from harness.tasks.classify import ClassifyFormat, LabelledText
from harness.tasks.generate import Exchange, GenerateFormat
from tests.adapters.trained import ANSWERS, DATED, THINKS, THOUGHTS, train
from tests.evaluation.bench import evaluate, predictions, results
from tests.models.checkpoints import edit_config, write_checkpoint, write_proxy

pytestmark = [pytest.mark.usefixtures("isolated"), pytest.mark.filterwarnings("ignore")]
BASE, ADAPTER = Path("base"), Path("adapter")
DOCS = Path(__file__).parents[2] / "docs/how-to/load-an-adapter-elsewhere.md"
TEXTS = {"aaa": "x", "bbb": "y", "a much longer text": "z", "c": "x"}
EXAMPLES = [LabelledText(text, text, {"a.b": label}) for text, label in TEXTS.items()]
COMMAND = ["--base=base", "--adapter=adapter", "--data=rows.csv"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("text,a.b\n" + "".join(f"{t},{c}\n" for t, c in TEXTS.items()))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def answer_by_readme(text):
    names = {"BASE": "base", "ADAPTER": "adapter", "TEXT": text}
    exec(python_blocks(ADAPTER / "README.md")[1], names)
    return names["answer"]


def classifier(name="llama", steps=0, place=BASE, **options):
    write_checkpoint(BASE, name)
    form = ClassifyFormat(load_tokenizer(place), 8, " is")
    train(BASE, ADAPTER, form, EXAMPLES, steps=steps, tokenizer=place, **options)


def generator(name, template, answers=ANSWERS, steps=0, **options):
    write_checkpoint(BASE, name)
    if name == "llama-bare":  # with no head stored, it generates through its embedding
        edit_config(BASE, tie_word_embeddings=True)
    form = GenerateFormat(load_tokenizer(BASE), 96, template)
    rows = [Exchange(prompt, prompt, answer) for prompt, answer in answers.items()]
    train(BASE, ADAPTER, form, rows, steps=steps, **options)


@pytest.mark.parametrize("name", ["llama", "llama-bare", "gpt2", "wrapper"])
def test_the_readme_of_a_classifier_gives_our_predictions(name):
    classifier(name, steps=30)
    evaluate(*COMMAND)
    ours = [row["predicted"] for row in predictions()]
    assert [answer_by_readme(text) for text in TEXTS] == ours == [e.labels for e in EXAMPLES]
    assert results()["base"]["tokenizer"] == identify_base(BASE)["tokenizer"]


@pytest.mark.parametrize(
    ("name", "template", "answers"),
    [
        ("llama-bare", None, ANSWERS),
        ("wrapper", THINKS, ANSWERS),
        ("llama", DATED + THINKS, THOUGHTS),
    ],
    ids=["plain", "chat", "thinking"],
)
def test_the_readme_of_a_generator_gives_its_answers(name, template, answers):
    generator(name, template, answers, steps=80)
    assert {prompt: answer_by_readme(prompt) for prompt in answers} == answers
    if template:
        assert hf.AutoTokenizer.from_pretrained(ADAPTER).chat_template == template


def test_the_docs_have_the_readmes_lines():
    classifier()
    assert python_blocks(ADAPTER / "README.md")[1] in python_blocks(DOCS)


def on(auto_class):
    return lambda path: peft.PeftModel.from_pretrained(auto_class.from_pretrained(BASE), path)


@pytest.mark.parametrize(
    ("name", "load", "loads"),
    [
        ("wrapper", peft.AutoPeftModelForCausalLM.from_pretrained, True),
        ("wrapper", peft.AutoPeftModel.from_pretrained, True),
        ("wrapper", hf.AutoModelForImageTextToText.from_pretrained, True),
        ("wrapper", on(hf.AutoModelForImageTextToText), True),
        ("wrapper", on(hf.AutoModelForCausalLM), False),
        ("wrapper", on(hf.AutoModel), False),
        ("wrapper", hf.AutoModelForCausalLM.from_pretrained, False),
        ("wrapper", hf.AutoModel.from_pretrained, False),
        ("llama-bare", peft.AutoPeftModelForCausalLM.from_pretrained, False),
        ("qwen", peft.AutoPeftModelForCausalLM.from_pretrained, True),
        ("qwen", hf.AutoModelForCausalLM.from_pretrained, True),
        ("qwen", on(hf.AutoModelForCausalLM), True),
    ],
)
def test_another_loader_applies_every_factor_or_raises(name, load, loads):
    generator(name, THINKS, steps=2, hub={"base_model_name_or_path": "base"})
    if not loads:
        with pytest.raises(
            ValueError, match=r"not found in the base model|Cannot infer the auto class"
        ):
            load("adapter")
        return
    found = [tensor for key, tensor in load("adapter").named_parameters() if "lora_B" in key]
    assert len(found) == len(read_adapter(ADAPTER).tensors) // 2
    assert all(tensor.any() for tensor in found)


def test_no_auto_class_loads_a_classifier_without_its_heads():
    classifier(hub={"base_model_name_or_path": "base"})
    for auto_class in (peft.AutoPeftModel, peft.AutoPeftModelForSequenceClassification):
        with pytest.raises(ValueError, match="Cannot infer the auto class"):
            auto_class.from_pretrained("adapter")


def test_the_tokenizer_keeps_its_digest_and_serves_for_a_base_without_one():
    classifier()
    assert identify_tokenizer(ADAPTER) == identify_tokenizer(BASE)
    (BASE / "tokenizer.json").unlink()
    evaluate(*COMMAND)


def test_a_tokenizer_that_needs_the_bases_config_is_saved_whole(tmp_path, monkeypatch):
    write_checkpoint(BASE, "gpt2")
    (BASE / "tokenizer_config.json").write_text("{}")  # as GPT-2's own names no class
    tokenizer = load_tokenizer(BASE)
    for folder in (ADAPTER, Path("again")):
        train(BASE, folder, ClassifyFormat(load_tokenizer(BASE), 8), EXAMPLES, steps=0)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert load_tokenizer(ADAPTER).eos_token == tokenizer.eos_token == "<|endoftext|>"
    for file in ADAPTER.iterdir():
        assert file.read_bytes() == Path("again", file.name).read_bytes()
        assert str(tmp_path).encode() not in file.read_bytes()
    evaluate(*COMMAND)
    assert results()["base"]["tokenizer"] == identify_tokenizer(BASE)


def test_a_tokenizer_from_the_data_stage_needs_no_flag():
    lone = Path("lone.json")
    lone.write_text(train_tokenizer(["a"]).to_str())
    classifier(steps=30, place=lone)
    evaluate(*COMMAND)
    assert results()["base"]["tokenizer"] == identify_tokenizer(lone)
    assert [answer_by_readme(text) for text in TEXTS] == [r["predicted"] for r in predictions()]


def test_a_folder_with_no_tokenizer_and_no_readme_gets_the_same_score():
    classifier(steps=2)
    evaluate(*COMMAND)
    first = results()
    for file in [*ADAPTER.glob("*token*"), *ADAPTER.glob("*.jinja"), ADAPTER / "README.md"]:
        file.unlink()
    evaluate(*COMMAND)
    assert (results()["adapter"], results()["logits"]) == (first["adapter"], first["logits"])


def test_a_name_in_the_readme_stays_text():
    name = "x'\n```\n<script>\x1b[2J"
    classifier(hub={"base_model_name_or_path": name, "revision": name})
    settings, lines = python_blocks(ADAPTER / "README.md")
    exec(settings, names := {})
    assert names["BASE"] == name
    assert ascii(name) in lines


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_files_get_the_users_mode(umask, mode):
    shapes, before = Shapes(2, 1, 16, 1, 1, 16, 16, 4, 32), os.umask(umask)
    try:
        classifier()
        write_proxy(BASE, Path("proxy"), "cpu", 0, remote_code=False)
        save_tiny(build_tiny(shapes, 0), shapes, Path("tiny"))
    finally:
        os.umask(before)
    files = [file for folder in ("adapter", "proxy", "tiny") for file in Path(folder).iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {mode}


def test_a_folder_that_went_through_a_mac_and_an_editor_is_the_same_adapter():
    classifier()
    note, digest = read_note(ADAPTER), digest_adapter(ADAPTER)
    for file in [*ADAPTER.iterdir(), *BASE.iterdir()]:
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7Mac OS X")
    path = ADAPTER / "harness.json"
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    evaluate(*COMMAND)
    assert (read_note(ADAPTER), results()["adapter"]) == (note, digest)

    path.write_text(json.dumps({"labels": note.labels})[:-1] + ', "labels": {}}')
    with pytest.raises(UsageError, match="duplicate key 'labels'"):
        read_note(ADAPTER)
