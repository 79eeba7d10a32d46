"""A file as people save it gives the same rows, or an error that names the line."""

import pytest

from harness.data.examples import Example, write_examples
from harness.errors import UsageError
from harness.evaluation.rows import read_rows

CLEAN = 'text,label\n"café, noir",007\n"two\nlines",NA\nplain,\n'
ROWS = [
    Example("1", "café, noir", {"label": "007"}),
    Example("2", "two\nlines", {"label": "NA"}),
    Example("3", "plain", {"label": None}),
]


def read(tmp_path, content, name="rows.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(tmp_path / name, "text", ["label"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "Test set\n\n" + CLEAN.replace("text,label", " Text , LABEL") + ",\n\n",
        'label;text\n007;café, noir\nNA;"two\nlines"\n;plain',
        '{"text": "café, noir", "label": "007"}\n\n{"text": "two\\nlines", "label": "NA"}\n'
        '{"text": "plain", "label": null}',
    ],
)
def test_the_same_rows(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_the_data_stages_own_rows(tmp_path):
    rows = [Example("U+41", "A", {"label": "Lu"})]
    write_examples(tmp_path / "test.jsonl", rows)
    assert read_rows(tmp_path / "test.jsonl", "text", ["label"]) == rows


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no header"),
        ("text,label\n", "no rows"),
        ("sentence,label\na,b\n", "--text"),
        (CLEAN + "a,b,c\n", "line 6: it has 3 cells"),
        (CLEAN + '"open,b\nc,d\n', "line 6"),
        (CLEAN + CLEAN, "line 6: it repeats the header"),
        (CLEAN + " ,b\n", "line 6: text is empty"),
        ("text,label,Label\na,b,c\n", "'label' twice"),
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ('{"text": "a", "label": 1}\n{"text": ', "line 2"),
        ('{"text": "a", "label": ["b"]}', "line 1: label must be text"),
        ('{"text": "a", "class": "b"}', "no row has 'label'"),
    ],
)
def test_a_doubt_is_an_error(tmp_path, content, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, content)
