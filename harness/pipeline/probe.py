"""Fingerprint the runtime, so that DVC reruns the stages when it changes."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.config.structuring import unstructure
from harness.errors import UsageError, require_extra
from harness.identity.base import VOCABULARIES
from harness.identity.cache import remembered
from harness.identity.canonical import digest_value
from harness.models.quantization import require_declared
from harness.probe.bundled import require_supported, runs_bundled_code
from harness.probe.fingerprints import write_fingerprints
from harness.probe.memory import require_room
from harness.probe.params import read_params
from harness.project.dvc_yaml import Project
from harness.receipts.external_inputs import BASE, base_folder
from harness.recording.checkpoint_dir import settle_finished
from harness.recording.process import exiting_on_error


def main() -> None:
    with exiting_on_error("probe"):
        project = Project.find()
        fingerprints = write_fingerprints(project)
        require_supported(project, read_params(project), fingerprints)
        require_usable_format(project, fingerprints)
        require_usable_base(project)
        settle_finished(project)


def require_usable_base(project: Project) -> None:
    """Only for our own train stage, and only if that may run."""
    params, train = read_params(project), project.stages.get("train")
    if not train or train.frozen or not runs_bundled_code(project, train):
        return
    if params.model.quantize:
        require_extra("qlora", ["bitsandbytes"])
    if base := base_folder(params.model).get(BASE):
        require_declared(base, params.model.quantize)
        require_room(base, params)


def require_usable_format(project: Project, fingerprints: dict[str, Any]) -> None:
    """Here, as no other stage is sure to run before the gates. A pass is remembered."""
    params = read_params(project)
    # A train stage of the user's own may format its rows in its own way.
    commands = " ".join(line for stage in project.stages.values() for line in stage.command)
    if not re.search(r"stages[./](train|evaluate)\b", commands):
        return
    base = base_folder(params.model).get(BASE)
    if base and not any((base / name).is_file() for name in VOCABULARIES):
        raise UsageError(
            f"model.base: there is no tokenizer in {base}: save it there with save_pretrained"
        )
    # The trial takes seconds, and only a template or a completion's ending is likely to fail it.
    if not (params.data.is_chat or (base and params.data.has_completions)):
        return

    def try_it() -> bool:
        if code := subprocess.run([sys.executable, "-m", "harness.probe.try_format"]).returncode:
            raise SystemExit(code)  # it has said why
        return True

    inputs = [fingerprints, unstructure(params.data), unstructure(params.model)]
    # In a checkout of harness, the fingerprints leave its code out.
    package = Path(__file__).parents[1]
    code = sorted(
        str(file) for part in ("data", "tasks") for file in package.glob(f"{part}/**/*.py")
    )
    remembered(f"format {digest_value(inputs)}", code, try_it)
