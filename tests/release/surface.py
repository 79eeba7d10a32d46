"""The public surface of whichever harness is installed. As a script, it prints surface.json.

The release runs this file too, so it uses nothing of harness but its public names.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

from harness.cli import main

STORED = Path(__file__).with_name("e7a9d8c")
ADAPTER = "artifacts/train/adapter"
LM_EVAL_SITE = sysconfig.get_path("purelib", vars={"base": f"{sys.prefix}/lm-eval"})
STAGES = ("probe", "data", "build", "parity", "repeat", "train", "evaluate")
NAMES = [
    *(f"harness:{name}" for name in ("stage", "install_adapter", "check_parity", "check_repeat")),
    "harness:GateFailed",
    "harness:kernels.mamba3.forward",
    "harness.kernels.mamba3:forward",
    *(f"harness.pipeline.{stage}:main" for stage in STAGES),
    *(f"harness.adapters:{name}" for name in ("install_adapter", "Graphs", "Graphs.__call__")),
    *(f"harness.adapters:{name}" for name in ("DeltaLinear", "DeltaLinear.forward")),
    *(f"harness.adapters:{name}" for name in ("GroupedDeltaLinear", "GroupedDeltaLinear.forward")),
    *(f"harness.adapters:InstalledAdapter.{name}" for name in ("identities", "without_delta")),
    "harness.integrations.lm_eval_model:AdaptedLM",
]
COMMANDS = [
    *("init", "verify", "diff", "audit", "id", "keep", "get"),
    *("run", "replay", "check", "evaluate", "lm-eval", "tune"),
]
_SCORED = f"--base base --adapter {ADAPTER} --threads 1"
USES = [
    ("project", "init new --gpu"),
    ("project", "verify"),
    ("project", "verify --allow-missing --allow-stale"),
    ("project", "diff"),
    ("project", "diff receipts ../programs/receipts"),
    ("project", f"diff {ADAPTER} base"),
    ("project", "audit"),
    ("project", "audit receipts/evaluate.json"),
    ("project", f"audit {ADAPTER}"),
    ("project", f"id {ADAPTER}"),
    ("project", "id base --weights"),
    ("project", "id rows.csv"),
    ("project", "keep"),
    ("project", "get 5e23570ba9d0 -o rows.jsonl"),
    ("programs", "replay --rev HEAD"),
    ("project", "check --kernel conv --backend torch --threads 1 --receipt"),
    ("project", f"evaluate {_SCORED} --data artifacts/data/test.jsonl"),
    ("project", "lm-eval --base base --adapter plain --include-path tasks --tasks pick"),
    ("project", "tune --rows 0"),
]
_TASK = {
    "task": "pick",
    "dataset_path": "csv",
    "dataset_kwargs": {"data_files": {"test": "rows.csv"}},
    "test_split": "test",
    "doc_to_text": "text",
    "output_type": "multiple_choice",
    "doc_to_choice": ["digit", "letter"],
    "doc_to_target": "ending",
}


def restore(name, folder):
    """A stored project under its real names, committed to a new repository."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    for path in list(folder.rglob("*.stored")):
        path.rename(path.with_suffix(""))
    if name == "programs":
        shutil.copytree(folder / "given", folder / "adapter")
        (folder / ".gitignore").write_text("/adapter\n")
    dvc = [sys.executable, "-m", "dvc", "init", "-q"]
    for command in (["git", "init", "-q"], dvc, ["git", "add", "-A"], ["git", "commit", "-qm."]):
        subprocess.run(command, cwd=folder, check=True)


def harness(folder, *arguments):
    out = io.StringIO()
    with (
        contextlib.chdir(folder),
        mock.patch.object(sys, "argv", ["harness", *arguments]),
        contextlib.redirect_stdout(out),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0, out.getvalue()
    raise AssertionError("harness did not exit")


def parameters(name):
    """The kind, name and default of each."""
    signature = inspect.signature(pkgutil.resolve_name(name))
    return [
        f"{each.kind.name} {each.replace(annotation=each.empty)}"
        for each in signature.parameters.values()
    ]


def flags(command):
    """Each spelling, with whether it takes a value or is required, and its default."""
    options = harness(Path(), command, "--help")[1].partition("\nOptions:")[2]
    found = {}
    for entry in re.split(r"\n  (?=-)", options)[1:]:
        names, value = re.match(r"((?:-[\w-]+(?:, )?)+)( \S)?", entry).groups()
        default = re.search(r"\[(required|default: [^;\]]+)", " ".join(entry.split()))
        for name in names.split(", "):
            found[name] = ("value" if value else "switch") + (f", {default[1]}" if default else "")
    return found


def use(place, project, command):
    """The exit code and the JSON's keys, of a command in a copy of the restored projects."""
    if command.startswith("lm-eval"):
        _prepare_lm_eval(place / project)
    code, out = harness(place / project, *command.split(), "--json")
    return {"exit": code, "keys": " ".join(sorted(set(_keys(json.loads(out), depth=2))))}


def _prepare_lm_eval(project):
    """It takes an adapter without heads."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    with contextlib.chdir(project):
        base = AutoModelForCausalLM.from_pretrained("base")
        get_peft_model(base, config).save_pretrained("plain")
    (project / "tasks").mkdir()
    (project / "tasks/pick.yaml").write_text(json.dumps(_TASK))


def _keys(value, depth):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, depth)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            yield key
            # Which remarks there are depends on the machine.
            yield from (f"{key}.{inner}" for inner in _keys(item, depth - 1) if key != "remarks")


def _describe(scratch):
    for name in ("project", "programs"):
        restore(name, scratch / "restored" / name)
    return {
        "python": {name: parameters(name) for name in NAMES},
        "flags": {command: flags(command) for command in COMMANDS},
        "json": {
            command: use(shutil.copytree(scratch / "restored", scratch / str(n)), project, command)
            for n, (project, command) in enumerate(USES)
        },
    }


if __name__ == "__main__":
    sys.path.append(LM_EVAL_SITE)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_describe(Path(scratch)), indent=1))
