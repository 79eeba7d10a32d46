import pytest
from transformers import PreTrainedTokenizerFast

from harness.config import Data
from harness.errors import AdapterRefused, UsageError
from harness.evaluation.loading import require_same_format
from harness.identity.adapter import Note
from harness.tasks import TASKS
from harness.tasks.classify import ClassifyFormat, LabelledText
from harness.tasks.generate import Exchange, GenerateFormat
from tests.evaluation.bench import word_tokenizer
from tests.models.checkpoints import TEMPLATE, byte_tokenizer

TOKENIZER = byte_tokenizer()
CHAT = Data(task="generate", train="rows.csv", test=0.1, chat=True)


def masked_and_trained(form, *exchanges):
    encoded = form.encode([Exchange("1", *exchange) for exchange in exchanges])
    parts = [(row.tokens[: row.start], row.tokens[row.start :]) for row in encoded.rows]
    return [tuple(map(form.decode, pair)) for pair in parts], encoded


def test_a_long_text_is_cut_and_counted_and_keeps_its_suffix():
    examples = [LabelledText("1", "0123456789", {"x": "p"}), LabelledText("2", "012", {"x": "new"})]
    encoded = ClassifyFormat(TOKENIZER, 6, " =").encode(examples, Note(labels={"x": ["o", "p"]}))
    assert [TOKENIZER.decode(list(row.tokens)) for row in encoded.rows] == ["0123 =", "012 ="]
    assert ([row.labels for row in encoded.rows], encoded.truncated) == ([{"x": 1}, {"x": -1}], 1)


def test_the_loss_covers_the_completion_and_its_stop_alone():
    texts, encoded = masked_and_trained(GenerateFormat(TOKENIZER, 99), ("xa", "by"))
    assert texts == [("xa", "by<end>")]
    (row,) = encoded.rows
    assert (list(row.places), len(row.targets["completion"])) == ([1, 2, 3], 3)


def test_of_a_chat_only_the_last_answer_is_trained_up_to_the_token_that_closes_it():
    turns = [("user", "1"), ("assistant", "2"), ("user", "3")]
    messages = tuple({"role": role, "content": content} for role, content in turns)
    texts, _ = masked_and_trained(
        TASKS["generate"].make_format(CHAT, TOKENIZER, None), (messages, "4")
    )
    prompt = "".join(f"<turn>{role}\n{content}</turn>\n" for role, content in turns)
    assert texts == [(prompt + "<turn>assistant\n", "4</turn>")]


def test_a_prompt_loses_its_start_before_a_completion_loses_its_end():
    rows = [("0123456789", "x"), ("0123456789", "tuvwxyz"), ("0", "uvwxyz")]
    texts, encoded = masked_and_trained(GenerateFormat(TOKENIZER, 8), *rows)
    assert texts == [("456789", "x<end>"), ("6789", "tuvw"), ("0", "uvwxyz<end>")]
    assert (encoded.truncated, encoded.unfinished) == (2, {1})


def test_a_cut_prompt_keeps_its_opening_token():
    texts, _ = masked_and_trained(GenerateFormat(TOKENIZER, 8), ("<turn>0123456789", "x"))
    assert texts == [("<turn>56789", "x<end>")]


def test_the_stop_is_the_token_that_closes_the_turn_and_not_a_later_one():
    form = GenerateFormat(TOKENIZER, 99, TEMPLATE.replace("{% endif", "{% else %}<end>{% endif"))
    assert form.describe()["loss_mask"]["trained"] == "COMPLETION</turn>"


def test_an_empty_thought_is_part_of_the_prompt_and_a_real_one_is_trained():
    template = (
        "{{ messages[0].content }}<think>{% if add_generation_prompt %}"
        "{{ '' if enable_thinking is not false else '</think>' }}{% else %}"
        "{{ '' if '</think>' in messages[1].content else '</think>' }}{{ messages[1].content }}"
        "{% endif %}"
    )
    rows = [("q", "x"), ("q", "hm</think>x")]
    texts, _ = masked_and_trained(GenerateFormat(TOKENIZER, 99, template), *rows)
    assert texts == [("q<think></think>", "x<end>"), ("q<think>", "hm</think>x<end>")]


def test_a_completion_that_the_tokenizer_cannot_spell_is_an_error():
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(), unk_token="<unknown>", eos_token="<pad>"
    )
    with pytest.raises(UsageError, match="cannot spell the completion of row 1"):
        masked_and_trained(GenerateFormat(tokenizer, 99), ("w1", " Paris"))


def test_a_template_that_prints_the_date_gives_the_same_rows_every_day():
    form = GenerateFormat(TOKENIZER, 99, "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    assert form.describe()["loss_mask"]["masked"].startswith("2025-01-01")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (TEMPLATE.replace("<turn>assistant", "<turn>model"), "cannot be told apart"),
        (TEMPLATE.replace("m.content", "m.value"), "cannot be told apart"),
        ("{{ raise_exception('no users') }}", "refuses row sample: no users"),
    ],
)
def test_a_template_that_gives_no_mask_is_an_error(template, message):
    with pytest.raises(UsageError, match=message):
        TASKS["generate"].make_format(CHAT, byte_tokenizer(template), None).describe()


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (GenerateFormat(TOKENIZER, 99, "." + TEMPLATE), "chat_template"),
        (GenerateFormat(TOKENIZER, 99), "loss_mask.trained"),
        (GenerateFormat(TOKENIZER, 98, TEMPLATE), "max_tokens"),
        (ClassifyFormat(TOKENIZER, 99), "task"),
    ],
)
def test_scoring_in_another_format_than_the_trained_one_is_refused(other, named):
    trained = GenerateFormat(TOKENIZER, 99, TEMPLATE)
    require_same_format(trained.describe(), trained)
    with pytest.raises(AdapterRefused, match=named):
        require_same_format(trained.describe(), other)
