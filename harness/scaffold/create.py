"""Start a project from this repository's own pipeline files. Nothing that exists is changed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from attrs import define, field

from harness.errors import UsageError
from harness.probe.bundled import template_root
from harness.project.paths import git_top
from harness.scaffold.editing import dump_yaml, load_yaml

IGNORE_FILES = (".gitignore", ".dvcignore", ".gitattributes")
_GPU_PARAMS = "examples/gpu/params.yaml"
_HARNESS_DEP = re.compile(r"^ +- harness(/\S*)?( +#.*)?\n", re.MULTILINE)
_PREDICTIONS = re.compile(r"- artifacts/evaluate/\w+\.jsonl$", re.MULTILINE)
_NEEDED_RULE = re.compile(r"^(/artifacts/.*|__pycache__/?|\* .*)$", re.MULTILINE)


@define
class Started:
    root: Path
    set_up: list[str] = field(factory=list)
    written: list[str] = field(factory=list)
    same: list[str] = field(factory=list)
    skipped: dict[str, list[str]] = field(factory=dict)
    """Files that differ from their templates; for an ignore file, the rules that it lacks."""


def start_project(folder: Path, *, gpu: bool = False, git_predictions: bool = False) -> Started:
    files = render_templates(gpu=gpu, git_predictions=git_predictions)
    started = Started(folder.resolve())
    if shutil.which("git") is None:
        raise UsageError("git is not installed, and DVC needs it")
    for name in files:
        _require_room(started.root / name)
    for name, content in files.items():
        _place(name, content, started)
    git_root = _find_git_root(started.root)
    if git_root is None:
        _set_up("git", ["git", "init", "--quiet"], started)
    if not _has_dvc(started.root, git_root or started.root):
        flags = [] if git_root in (None, started.root) else ["--subdir"]
        # -P, or a dvc.py or yaml.py of the user's would be imported.
        _set_up("DVC", [sys.executable, "-P", "-m", "dvc", "init", *flags], started)
        # It turns DVC's analytics off, as the user has not seen DVC's notice of them.
        shutil.copyfile(template_root() / ".dvc/config", started.root / ".dvc/config")
    return started


def render_templates(*, gpu: bool = False, git_predictions: bool = False) -> dict[str, str]:
    root = template_root()

    def read(name: str) -> str:
        return (root / name).read_text(encoding="utf-8")

    scripts = sorted(f"stages/{path.name}" for path in root.glob("stages/*.py"))
    params = read("params.yaml")
    # An installed harness is in the probe's fingerprint, by content, and no dep.
    pipeline = _HARNESS_DEP.sub("", read("dvc.yaml"))
    if git_predictions:
        pipeline = _PREDICTIONS.sub(r"\g<0>: {cache: false}", pipeline)
    return {
        "dvc.yaml": pipeline,
        "params.yaml": _with_values(params, read(_GPU_PARAMS)) if gpu else params,
    } | {name: read(name) for name in (*scripts, *IGNORE_FILES)}


def _with_values(commented: str, preset: str) -> str:
    params, values = load_yaml(commented), load_yaml(preset)
    # A plan holds the launch configs of one kind of GPU, and its file is not the user's.
    values["kernels"].pop("plan", None)
    values["kernels"]["check"] = []  # the example also gates kernels that its model does not use
    for section, settings in values.items():
        for key, value in settings.items():
            params.setdefault(section, {})[key] = value
    return dump_yaml(params, like=commented)


def missing_rules(template: str, text: str) -> list[str]:
    return [rule for rule in _NEEDED_RULE.findall(template) if rule not in text.splitlines()]


def _require_room(path: Path) -> None:
    nearest = next(parent for parent in path.parents if os.path.lexists(parent))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is in the way: it is not a folder")


def _place(name: str, content: str, started: Started) -> None:
    path = started.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(path):
        with path.open("xb") as stream:
            stream.write(content.encode())
        started.written.append(name)
        return
    theirs = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if theirs == content:
        started.same.append(name)
    else:
        started.skipped[name] = missing_rules(content, theirs) if name in IGNORE_FILES else []


def _find_git_root(root: Path) -> Path | None:
    """A folder that the repository around it ignores can commit nothing, so it gets its own."""
    top = git_top(root)
    if top in (None, root):
        return top
    asked = subprocess.run(["git", "check-ignore", "dvc.yaml"], cwd=root, capture_output=True)
    return None if asked.returncode == 0 else top


def _has_dvc(root: Path, git_root: Path) -> bool:
    within = [folder for folder in (root, *root.parents) if folder.is_relative_to(git_root)]
    return any((folder / ".dvc").is_dir() for folder in within)


def _set_up(tool: str, command: list[str], started: Started) -> None:
    env = os.environ | {"DVC_NO_ANALYTICS": "1"}
    done = subprocess.run(command, cwd=started.root, env=env, capture_output=True, text=True)
    if done.returncode:
        cause = " ".join(done.stderr.split())
        raise UsageError(f"cannot set up {tool}: {cause}; the files are written, so run it again")
    started.set_up.append(tool)
