"""Add the optional `export` stage to a project."""

from pathlib import Path

from harness.errors import UsageError
from harness.export.config import STAGE_COMMAND
from harness.project.dvc_yaml import FINGERPRINTS, PIPELINE_FILE, Project, is_within
from harness.project.layout import EXPORT_DEPS, REFERENCE, TOKENIZER
from harness.project.params import PARAMS_FILE
from harness.receipts.frozen import TINY_MODEL
from harness.scaffold.editing import dump_yaml, load_yaml, read_text, rewrite

_PARAMS = """
export:
  format: peft  # peft, merged, gguf-lora or gguf
  quantize: null  # for GGUF: q8_0 or q4_k_m; null is F16
  max_drop: 0.02  # the export fails if its score is worse by more
"""
_FINGERPRINTS = ("runtime", "base", "data", "metric_code")


def add_export_stage(folder: Path) -> list[str]:
    """Gives the files that it changed."""
    project = Project(folder.resolve())
    own, evaluate = project.stages.get("export"), project.stages.get("evaluate")
    if own and STAGE_COMMAND not in own.command:
        raise UsageError(f"{PIPELINE_FILE} has an export stage of your own: rename that one")
    if own:
        return []
    if not (evaluate and is_within(REFERENCE, evaluate.outs)):
        raise UsageError("evaluate keeps no reference here yet: run `harness init --upgrade`")
    if any(key.split(".")[0] == "export" for one in project.stages.values() for key in one.params):
        raise UsageError(f"a stage of yours reads `export` in {PARAMS_FILE}: rename that section")
    pipeline = load_yaml(old := read_text(project.root / PIPELINE_FILE))
    fingerprints = (f"{FINGERPRINTS}/{name}.json" for name in _FINGERPRINTS)
    pipeline["stages"]["export"] = {
        "cmd": STAGE_COMMAND,
        "deps": [*fingerprints, TINY_MODEL, TOKENIZER, *EXPORT_DEPS],
        "params": ["runtime", "data", "model", "evaluate", "export"],
        "outs": [
            "artifacts/export/model",
            "artifacts/export/predictions.jsonl",
            "artifacts/export/questions.jsonl",
            {"receipts/export.json": {"cache": False, "persist": True}},
        ],
    }
    files = {PIPELINE_FILE: dump_yaml(pipeline, like=old)}
    if "export" not in load_yaml(params := read_text(project.root / PARAMS_FILE)):
        document = load_yaml(params)
        document["export"] = load_yaml(_PARAMS)["export"]
        document.yaml_set_comment_before_after_key("export", before="\n")
        files[PARAMS_FILE] = dump_yaml(document, like=params)
    for name, text in reversed(files.items()):
        rewrite(project.root / name, text)
    return list(files)
