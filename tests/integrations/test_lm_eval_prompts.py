"""Under lm-eval an adapter gets the tokens that trained it, and stops where it was trained to."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from tokenizers import processors

from harness.data.tokens import digest_template, load_tokenizer
from harness.errors import HarnessError, UsageError
from harness.tasks.generate import Exchange, GenerateFormat
from tests.adapters.trained import ANSWERS, DATED, THINKS, THOUGHTS, train
from tests.evaluation.hub_cache import COMMIT, put_on_hub
from tests.integrations.test_lm_eval import COMMAND, project, pytestmark  # noqa: F401
from tests.models.checkpoints import byte_tokenizer, write_checkpoint

BASE, ADAPTER = Path("base"), Path("adapter")
# As Llama 2's does, it puts white space around an answer.
PADS = THINKS.replace("{{ m.content }}", " {{ m.content }} ")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def taught(template, answers=ANSWERS, *, steps=0, adds="$A", name="llama"):
    """The base has another template, and ends a text with `<end>`, where chats end a turn."""
    for folder in (BASE, ADAPTER):
        shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(BASE, name)
    tokenizer = byte_tokenizer()
    marks = processors.TemplateProcessing(single=adds, special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = marks
    tokenizer.save_pretrained(BASE)
    form = GenerateFormat(load_tokenizer(BASE), 96, template)
    examples = [Exchange(prompt, prompt, answer) for prompt, answer in answers.items()]
    train(BASE, ADAPTER, form, examples, steps=steps)
    return form.encode(examples).rows


def as_released():
    """The folder as it was before it held a tokenizer, a template or the thinking flag."""
    for file in [*ADAPTER.glob("*token*"), *ADAPTER.glob("*.jinja")]:
        file.unlink()
    note = json.loads((ADAPTER / "harness.json").read_text())
    del note["thinking"]
    (ADAPTER / "harness.json").write_text(json.dumps(note))


def adapted(**options):
    return import_module("harness.integrations.lm_eval_model").AdaptedLM(BASE, ADAPTER, **options)


def chat(model, text):
    return model.apply_chat_template([{"role": "user", "content": text}])


def generate(model, prompts):
    request = import_module("lm_eval.api.instance").Instance
    settings = {"until": [], "max_gen_toks": 16}
    return model.generate_until([request("generate_until", {}, (p, settings), 0) for p in prompts])


def remarks(model):
    return " ".join(model._prompter.describe()["remarks"])


@pytest.mark.parametrize("adds", ["$A", "<end> $A", "$A <end>"])
@pytest.mark.parametrize(
    ("template", "answers"),
    [(None, ANSWERS), (THINKS, ANSWERS), (DATED + THINKS, THOUGHTS), (PADS, ANSWERS)],
    ids=["plain", "chat", "thinking", "padded"],
)
def test_the_tokens_are_those_of_training(template, answers, adds):
    rows, model = taught(template, answers, adds=adds), adapted()
    for (text, answer), row in zip(answers.items(), rows, strict=True):
        prompt, tokens = chat(model, text) if template else text, list(row.tokens)
        assert model.tok_batch_encode([prompt])[0].tolist() == [tokens[: row.start]]
        asked, answered = model._encode_pair(prompt, answer)
        assert asked == tokens[: row.start]
        assert answered == tokens[row.start : -2 if template == PADS else -1]
    assert bool(remarks(model)) == (answers is THOUGHTS)


@pytest.mark.parametrize(("name", "template"), [("wrapper", PADS), ("llama", None)])
def test_an_answer_ends_at_its_stop_token_in_any_batch(name, template):
    taught(template, steps=100, name=name)
    (BASE / "generation_config.json").write_text('{"eos_token_id": 1, "no_repeat_ngram_size": 1}')
    for size in (1, 8):
        model = adapted(batch_size=size)
        prompts = [chat(model, text) if template else text for text in ANSWERS]
        assert generate(model, prompts) == list(ANSWERS.values())


def test_another_trainers_adapter_stops_at_the_end_of_its_turn_and_gets_no_end_token():
    taught(THINKS, steps=100, adds="$A <end>")
    (ADAPTER / "harness.json").unlink()
    (BASE / "generation_config.json").write_text('{"repetition_penalty": 1.001}')
    model = adapted(batch_size=8, thinking=False)
    assert generate(model, [chat(model, text) for text in ANSWERS]) == list(ANSWERS.values())
    assert model.observed()["prompting"]["generation_defaults"] == {"repetition_penalty": 1.001}
    assert [model.tokenizer.decode(part) for part in model._encode_pair("x", " y")] == ["x", " y"]


def test_an_older_folder_is_refused_until_it_is_given_its_template():
    row, _ = taught(THINKS)
    as_released()
    with pytest.raises(HarnessError, match=r"(?s)trained with the chat template.*--chat-template"):
        chat(adapted(), "1")
    Path("mine.jinja").write_text(THINKS + " ")
    with pytest.raises(HarnessError, match=r"and mine\.jinja has"):
        chat(adapted(chat_template="mine.jinja"), "1")

    Path("mine.jinja").write_text(THINKS, "utf-8-sig")
    model = adapted(chat_template="mine.jinja")
    assert chat(model, "1") == model.tokenizer.decode(list(row.tokens[: row.start]))
    assert "pass --thinking" in remarks(model)


def test_rows_of_both_kinds_leave_the_choice_to_the_user():
    taught(THINKS, ANSWERS | {"3": "</think>x"})
    with pytest.raises(UsageError, match="--thinking or --no-thinking"):
        chat(adapted(), "1")
    assert [chat(adapted(thinking=flag), "1")[-1] for flag in (True, False)] == ["+", "-"]


def test_any_other_prompting_is_remarked_on():
    taught(None)
    chat(model := adapted(max_length=20), "1")
    assert "trained on plain text" in remarks(model)
    generate(model, ["123456"])
    assert "cut to their last 4 tokens" in remarks(model)

    refuses = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    taught(refuses + THINKS)
    model = adapted(thinking=True)
    model.apply_chat_template([{"role": role, "content": role} for role in ("system", "user")])
    assert "trained with thinking off" in remarks(model)
    assert "no system message" in remarks(model)


def test_the_command_on_a_hub_base_says_how_it_prompted(project, monkeypatch):  # noqa: F811
    taught(THINKS, steps=100)
    put_on_hub(BASE, "lab/small", monkeypatch)
    as_released()
    project.write("mine.jinja", THINKS)
    rows = ({"text": text, "gold": answer} for text, answer in ANSWERS.items())
    project.write("documents.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    project.edit("tasks/say.yaml", '"max_gen_toks": 3', '"max_gen_toks": 12')
    command = [*COMMAND, "--tasks=say", "--base=lab/small", "--revision=main"]

    assert "--apply-chat-template prompts it" in project.harness(*command).out
    assert project.receipt("lm-eval").results["prompting"]["remarks"]
    assert project.harness(*command, "--no-thinking").code == 2
    assert project.harness(*command, "--apply-chat-template").code == 1
    flags = ["--apply-chat-template", "--chat-template=mine.jinja", "--no-thinking"]
    assert project.harness(*command, *flags).code == 0

    results = project.receipt("lm-eval").results
    assert json.loads((project / "artifacts/lm-eval/results.json").read_text())["results"]["say"][
        "exact_match,none"
    ] == pytest.approx(1)
    assert results["base_source"] == {"name": "lab/small", "revision": COMMIT}
    assert results["prompting"] == {
        "chat_template": digest_template(THINKS),
        "thinking": False,
        "stops_at": ["<end>", "</turn>"],
        "generation_defaults": {},
        "remarks": [],
    }
    assert project.harness("verify").code == 0
