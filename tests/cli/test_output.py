"""Names stay text, a reviewer needs no torch, and the shipped workflow and hook do their jobs."""

import html
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from harness.cli.render.text import aligned, table
from harness.identity.artifacts import identify
from harness.project.params import read_mapping
from harness.publish.markdown import inert
from tests.toy.project import ADAPTER, WEIGHTS

ROOT = Path(__file__).parents[2]
AWKWARD = '\x1b[2J\u202e\n# <img src=x> [a](b) **c** `d` | @e "] --> www.f.invalid ```'


@pytest.mark.parametrize(
    "text", [*AWKWARD.split()[1:], "_a_", "a_b", "x\\|y", "&amp;", "~~a~~", "a: b"]
)
def test_markdown_shows_a_name_as_it_is(text):
    renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = renderer.render(f"| h |\n| --- |\n| {inert(text)} |")
    (cell,) = re.findall(r"<td>(?:<code>)?(.*?)(?:</code>)?</td>", page)
    assert "<" not in cell
    assert html.unescape(cell) == text


def test_names_stay_text_in_the_terminal_in_markdown_and_in_mermaid(toy):
    odd = toy.reissue(
        "evaluate", stage=AWKWARD, results={"scores": {AWKWARD: {"accuracy": AWKWARD}}}
    )
    for command in (["verify"], ["diff"], ["audit"], ["audit", odd.id]):
        text = toy.harness(*command).out
        assert "\\x1b[2J\\u202e\\n#" in text
        assert all(line.isprintable() for line in text.splitlines())
    for command in (["diff"], ["audit"], ["audit", odd.id]):
        page = toy.harness(*command, "--markdown").out
        assert not re.search(r"<img|\[a\]|\*\*c|`d`|@e|www\.|\x1b", page.partition("```mermaid")[0])
    (drawing,) = re.findall(r"```mermaid\nflowchart LR\n(.*?)\n```\n", page, re.DOTALL)
    allowed = r'  n\d\["[\w #;.,-]+"\]|  n\d --> n\d'
    assert [bool(re.fullmatch(allowed, line)) for line in drawing.splitlines()] == [True] * 7


def test_a_long_diff_fits_a_pull_request_comment(toy):
    toy.reissue(
        "data", inputs={"sources": {f"code/{'x' * 90}{n}.py": "0" * 64 for n in range(900)}}
    )
    page = toy.harness("diff", "--markdown").out
    assert len(page) < 65_536
    assert "more rows" in page


def test_id_gives_the_digests_of_a_file_a_model_and_an_adapter(toy):
    def digests(*arguments):
        printed = toy.harness("id", "--json", *arguments).json
        return {key: printed[key] for key in ("sha256", "weights", "adapter") if key in printed}

    recorded = toy.receipt("train").outputs[WEIGHTS]
    assert digests(WEIGHTS) == recorded
    assert digests(ADAPTER)["adapter"] == recorded["adapter"]
    assert digests("raw.csv") == identify(toy / "raw.csv")
    (toy / f"{ADAPTER}/adapter_config.json").unlink()
    assert digests(ADAPTER) == digests(WEIGHTS, "--weights") == {"weights": recorded["weights"]}
    missing = toy.harness("id", "--json", "nothing")
    assert (missing.code, missing.json["status"]) == (2, "error")


@pytest.mark.slow
def test_a_reviewer_needs_no_torch(toy):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, peft=None)\n"
        "from harness.cli import main\n"
        "for line in sys.argv[1:]:\n"
        "    sys.argv = ['harness', *line.split()]\n"
        "    try: main()\n"
        "    except SystemExit as stop: print('exit', stop.code)"
    )
    commands = ("verify", "diff first", f"audit {ADAPTER}", f"id {ADAPTER}", "keep", "--help")
    done = toy.call(sys.executable, "-c", script, *commands)
    assert re.findall(r"^exit (\d)", done.out, re.MULTILINE) == list("010000")


SHAPES = [None, True, 1.5, "x", [], [{}], {}, {"a": None}, {"a": [1]}, {"a": {"accuracy": [0]}}]
RESULTS = (
    "scores gates metrics backends base adapter identities rows predictions failures leftovers"
)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_of_any_shape_never_end_in_a_traceback(toy, shape):
    runtime = dict.fromkeys(["device", "cpu", "packages", "environment"], shape)
    results = dict.fromkeys(RESULTS.split(), shape)
    gate = toy.reissue("gate", results=results, verdict="fail")
    toy.reissue(
        "evaluate", results=results, inputs={"runtime": runtime, "upstream": {"g": gate.id}}
    )
    for command in (["verify"], ["diff"], ["audit", "receipts/evaluate.json", "--markdown"]):
        assert toy.harness(*command).code == 1
    assert toy.harness("audit").code == 0


def test_bad_usage_is_also_one_json_object(bare):
    result = bare.harness("verify", "--json", "--no-such-flag")
    assert (result.code, result.json["status"]) == (2, "error")
    assert "--no-such-flag" in result.err


@pytest.mark.slow
def test_the_hook_stops_a_commit_that_its_receipts_do_not_hold_for(toy):
    (hook,) = read_mapping(ROOT / "examples/ci/pre-commit-config.yaml")["repos"][0]["hooks"]
    toy.write(".git/hooks/pre-commit", f"#!/bin/sh\n{hook['entry']}\n")
    (toy / ".git/hooks/pre-commit").chmod(0o755)
    toy.edit("code/data.py", "import harness", "import harness  # note")
    toy.commit()
    toy.edit("params.yaml", "lr: 2", "lr: 3")
    refused = toy.call("git", "commit", "-am", "Unrun", check=False)
    assert refused.code == 1
    assert "train.lr" in refused.err


def test_the_version_is_the_installed_one(bare):
    assert bare.harness("--version")[:2] == (0, f"harness {metadata.version('harness')}\n")


@pytest.mark.parametrize(
    "command",
    [["id"], ["audit"], ["diff"], ["init"], ["replay"], ["get", "0" * 8, "-o"]],
    ids=lambda command: command[0],
)
def test_a_name_that_is_too_long_is_one_message(bare, command):
    done = bare.harness(*command, "x" * 300)
    assert (done.code in (2, 3), done.err.count("\n")) == (True, 1)


def test_a_table_shows_each_cell_as_the_text_that_it_is():
    rows = [("007", "1e3", " [b]x"), ("1.50", "a\nb", "\x1b[31m")]
    assert table(rows) == ["007    1e3     [b]x", "1.50   a\\nb   \\x1b[31m"]


def test_a_short_row_runs_on_across_the_columns():
    rows = [("cause", "a long sentence"), ("effect", "train", "x"), ("", "evaluate", "y")]
    assert aligned(rows) == [
        "cause    a long sentence",
        "effect   train      x",
        "         evaluate   y",
    ]
