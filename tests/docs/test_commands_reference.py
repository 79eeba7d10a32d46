"""The commands reference has the commands and flags that `--help` has."""

import re
import sys

import pytest

from harness.cli import main
from tests.docs.pages import ROOT, table_rows

PAGE = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
FLAG = r"(?<![\w-])--?[a-z][\w-]*"


@pytest.fixture
def real(monkeypatch, capsys):
    def listed_under(title, *command):
        monkeypatch.setattr(sys, "argv", ["harness", *command, "--help"])
        with pytest.raises(SystemExit):
            main()
        section = capsys.readouterr().out.split(f"\n{title}:\n")[1].split("\n\n")[0]
        return re.findall(r"^  (\S.*?)(?:  |$)", section, re.MULTILINE)

    flags = {
        command: set(re.findall(FLAG, " ".join(listed_under("Options", command)))) - {"--help"}
        for command in listed_under("Commands")
    }
    return flags | {"": set(re.findall(FLAG, " ".join(listed_under("Options"))))}


def documented(page):
    """The flags by command. Those of `harness` itself are named above the first section."""
    flags = {command: set() for command in re.findall(r"^## harness (.*)$", page, re.MULTILINE)}
    for heading, cells in table_rows(page):
        if heading.startswith("harness "):
            flags[heading.removeprefix("harness ")].update(re.findall(FLAG, cells[0]))
    return flags | {"": set(re.findall(FLAG, page.split("\n## ")[0]))}


def test_every_command_and_flag_is_listed_and_no_other(real):
    assert documented(PAGE) == real


@pytest.mark.parametrize(
    ("right", "wrong", "commands"),
    [
        ("| `--remote`, `-r` |", "| `--remote` |", {"get"}),
        ("| `--rev` |", "| `--rev`, `--force` |", {"replay"}),
        ("## harness tune", "## harness time", {"tune", "time"}),
    ],
)
def test_a_wrong_page_is_caught(real, right, wrong, commands):
    listed = documented(PAGE.replace(right, wrong))
    assert {name for name in listed | real if listed.get(name) != real.get(name)} == commands
