"""Drive a real project from outside."""

import json
import os
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML


def run(project, *command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    # One gate worker: the tests share the cores already, and each worker costs its imports.
    variables |= {"LOKY_MAX_CPU_COUNT": "1"}
    return subprocess.run(
        [sys.executable, "-m", *command],
        cwd=project,
        env=os.environ | {"PATH": path, "DVC_NO_ANALYTICS": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def cached(folder):
    """The variables that turn the gate cache on, in this folder."""
    return {"HARNESS_CACHE": str(folder), "HARNESS_GATE_CACHE": "on", "CI": ""}


def set_params(project, **sections):
    params = YAML().load(project / "params.yaml")
    for name, values in sections.items():
        params[name].update(values)
    YAML().dump(params, project / "params.yaml")


def receipt_bytes(project):
    return {path.name: path.read_bytes() for path in (project / "receipts").glob("*.json")}


def out_of_date(project):
    return set(json.loads(run(project, "dvc", "status", "--json").stdout)) - {"probe"}
