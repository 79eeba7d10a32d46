import pytest

from harness.config import TINY_VOCABULARY, Data
from harness.data.examples import read_examples, write_examples
from harness.data.rows import MISSING
from harness.data.tokens import END, load_tokenizer, train_tokenizer
from harness.errors import UsageError
from harness.identity.adapter import Note
from harness.tasks.classify import ClassifyFormat, LabelledText, unicode_splits


@pytest.fixture(scope="module")
def splits():
    return unicode_splits(Data().labels)


def test_about_a_tenth_is_held_out_and_no_name_is_in_both(splits):
    train, test = ({example.text for example in splits[name]} for name in ("train", "test"))
    assert len(train) + len(test) == 12_771
    assert 0.09 < len(test) / 12_771 < 0.11
    assert not train & test


def test_a_decomposition_is_a_tag_or_canonical_or_missing(splits):
    labels = {example.id: example.labels for split in splits.values() for example in split}
    found = [labels[name]["decomposition"] for name in ("U+00B2", "U+00E9", "U+0041")]
    assert found == ["super", "canonical", None]


def test_the_tokenizer_repeats_fits_the_model_and_loses_no_text(splits):
    first, second = (train_tokenizer(row.text for row in splits["train"]) for _ in range(2))
    assert first.to_str() == second.to_str()
    assert first.get_vocab_size() <= TINY_VOCABULARY
    tokens = first.encode("never seen: ñ").ids
    assert tokens[-1] == first.token_to_id(END)
    assert first.decode(tokens).strip() == "never seen: ñ"


def test_missing_and_unseen_labels_get_no_class_and_a_cut_row_keeps_its_end_token(tmp_path):
    examples = [
        LabelledText(str(i), "A B C D E", {"h": label})
        for i, label in enumerate(["y", None, "new"])
    ]
    train_tokenizer(["A"]).save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    rows = ClassifyFormat(tokenizer, 4).encode(examples, Note(labels={"h": ["x", "y"]})).rows
    assert list(rows[0].tokens[3:]) == [tokenizer.convert_tokens_to_ids(END)]
    assert [row.labels["h"] for row in rows] == [1, MISSING, MISSING]


def test_examples_survive_their_file_and_a_bad_line_is_named(tmp_path):
    path, examples = tmp_path / "rows.jsonl", [LabelledText("1", "a\u2028b\n", {"h": None})]
    write_examples(path, examples)
    assert read_examples(path, LabelledText) == examples
    path.write_bytes(path.read_bytes() + b"{")
    with pytest.raises(UsageError, match="line 2"):
        read_examples(path, LabelledText)
