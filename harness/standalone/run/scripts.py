"""What can be read off a command: the scripts that it runs, and the files that it names."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from harness.project.dvc_yaml import Project, is_code, is_within
from harness.recording.imports import belongs_to

_BETWEEN_WORDS = re.compile(r"""[\s;&|()'"]+""")
_SHELL = re.compile(r"(ba|da|k|z)?sh")
_SHELL_LINE = re.compile(rb"#!.*\b(ba|da|k|z)?sh\b")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
_HIDES_IMPORTS = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)|\bunset +PYTHONPATH|\benv +-i|\bpython[\d.]* +-\w*[IES]"
)
_LONGEST_SCRIPT = 1 << 20


def find_scripts(
    project: Project, command: Sequence[str], outs: Sequence[str]
) -> tuple[list[str], bool]:
    """Those in the project, and whether one starts a Python in a way that keeps it from reporting.

    Shell text is searched for further scripts, as no shell reports what it runs.
    """
    has_shell = any(_SHELL.fullmatch(Path(word).name) for word in command)
    texts = [text for flag, text in pairwise(command) if has_shell and re.fullmatch(r"-\w*c", flag)]
    waiting = [*filter(None, [shutil.which(command[0])]), *filter(_is_script, _files(command))]
    waiting += [script for text in texts for script in _scripts_in(text)]
    names: dict[str, None] = {}
    while waiting:
        name = project.relative(path := waiting.pop(0))
        if name not in names and _is_own(project, name) and not is_within(name, outs):
            names[name] = None
            texts.append(_shell_text(path))
            waiting += _scripts_in(texts[-1])
    return list(names), any(map(_HIDES_IMPORTS.search, texts))


def files_in_command(project: Project, command: Sequence[str]) -> list[str]:
    """The project's files that are arguments, and its folders that are the value of a flag."""
    names = []
    for flag, word in pairwise(command):
        option, _, value = word.rpartition("=")
        is_value = option or flag.startswith("--")
        # Unlike Path, os.path takes an argument that is too long to be a file name.
        if _files([value]) or (is_value and os.path.isdir(value)):  # noqa: PTH112
            names.append(project.relative(value))
    return [name for name in dict.fromkeys(names) if name != "." and _is_own(project, name)]


def _files(words: Iterable[str]) -> list[str]:
    return list(filter(os.path.isfile, words))


def _scripts_in(text: str) -> Iterator[str]:
    return filter(_is_script, _files(dict.fromkeys(_BETWEEN_WORDS.split(text))))


def _is_own(project: Project, name: str) -> bool:
    path = Path(os.path.normpath(project.root / name))
    in_a_venv = any((above / "pyvenv.cfg").exists() for above in path.parents[:2])
    return belongs_to(project, path) and not in_a_venv


def _is_script(path: str) -> bool:
    return is_code(path) or _head(path, 2) == b"#!"


def _shell_text(path: str) -> str:
    is_shell = path.endswith((".sh", ".bash")) or _SHELL_LINE.match(_head(path, 200))
    return _COMMENT.sub("", os.fsdecode(_head(path, _LONGEST_SCRIPT))) if is_shell else ""


def _head(path: str, size: int) -> bytes:
    if not os.access(path, os.R_OK):
        return b""
    with Path(path).open("rb") as stream:
        return stream.read(size)
