"""The runtime of a child process, whose Python environment may not be ours."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.identity.packages import ALL_PACKAGES, DISTRIBUTIONS, digest_package
from harness.identity.runtime import describe_cpu, describe_gpu, numeric_environment

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_PIP_SHELL_WRAPPER = re.compile(r"""'''exec' "?([^"\n]+?)"? "\$0\"""")


def find_python(
    command: Sequence[str], chosen: str | None
) -> tuple[str | None, str, dict[str, str]]:
    """The child's interpreter, how we know, and the variables that `env` sets for it."""
    words, variables = list(command), dict(os.environ)
    if Path(words[0]).name == "env":
        words.pop(0)
        while words and re.match(r"\w+=", words[0]):
            name, _, variables[name] = words.pop(0).partition("=")
    path = variables.get("PATH")
    if chosen:
        if not (python := shutil.which(chosen, path=path)):
            raise UsageError(f"--python {chosen} is not a program")
        return python, "option", variables
    program = shutil.which(words[0], path=path) if words else None
    for candidate in (program, *_interpreters(program)) if program else ():
        if _PYTHON.fullmatch(Path(candidate).name) and (
            python := shutil.which(candidate, path=path)
        ):
            return python, "command", variables
    # A shell script or a launcher may start any Python, and the receipt says that this is a guess.
    python = shutil.which("python", path=path) or shutil.which("python3", path=path)
    return python, "PATH", variables


def describe_environment(python: str | None, how: str, variables: dict[str, str]) -> dict[str, Any]:
    found = _inventory(python, variables) if python else {"distributions": {}, "locations": {}}
    versions, locations = found["distributions"], found.pop("locations")
    packages = {
        name: {"version": _version(name, versions), "sha256": digest_package(folders)}
        for name, folders in locations.items()
    }
    runtime = found | {
        "python_from": how,
        "packages": packages,
        "environment": numeric_environment(variables),
        "device": "unobserved",
        "cpu": describe_cpu(),
    }
    with contextlib.suppress(UsageError):  # a machine without a GPU is no error here
        runtime["gpu"] = describe_gpu()
    return runtime


def _interpreters(script: str) -> list[str]:
    with Path(script).open("rb") as stream:
        head = stream.read(1024).decode(errors="replace")
    if not head.startswith("#!"):
        return []
    return [*head[2:].partition("\n")[0].split(), *_PIP_SHELL_WRAPPER.findall(head)]


def _inventory(python: str, variables: dict[str, str]) -> dict[str, Any]:
    script = Path(__file__).with_name("inventory.py")
    command = [python, str(script), *ALL_PACKAGES]
    done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UsageError(f"cannot list the packages of {python} (3.8 or later): {reason}") from None


def _version(name: str, versions: dict[str, str]) -> str:
    names = DISTRIBUTIONS.get(name, (name.replace("_", "-"),))
    return next((versions[known] for known in names if known in versions), "unknown")
