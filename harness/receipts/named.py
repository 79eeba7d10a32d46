"""Inputs that params name: data files, a base, a kernel plan. Each one's role is its param."""

import re
from pathlib import Path

from harness.config import BUILT_IN_DATA, TINY, Data, Kernels, Model
from harness.errors import UsageError
from harness.identity.artifacts import identify_cached
from harness.identity.base import DOWNLOADED, base_files, identify_base_cached, require_base_files
from harness.identity.files import list_files

BASE = "model.base"
CHAT_TEMPLATE = "data.chat_template"
PLAN = "kernels.plan"
Named = dict[str, Path]


def data_files(data: Data) -> Named:
    splits = {"data.train": data.train, "data.validation": data.validation, "data.test": data.test}
    return _paths({role: name for role, name in splits.items() if name != BUILT_IN_DATA})


def chat_template_file(data: Data) -> Named:
    return _paths({CHAT_TEMPLATE: data.chat_template})


def plan_file(kernels: Kernels) -> Named:
    return _paths({PLAN: kernels.plan})


def base_folder(model: Model) -> Named:
    """Empty for the tiny base. A hub model is fetched into the hub's own cache, if need be."""
    if model.base == TINY:
        return {}
    if model.revision is not None:
        return {BASE: _from_hub(model)}
    folder = Path(model.base).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"model.base: there is no folder {model.base}; "
            "for a model on the hub, set model.revision to one of its commits"
        )
    return {BASE: folder}


def identify_named(role: str, path: Path) -> dict[str, str]:
    if not path.exists():
        raise UsageError(f"{role}: {path} does not exist")
    return identify_base_cached(path) if role == BASE else identify_cached(path)


def named_files(role: str, path: Path) -> list[Path]:
    return base_files(path) if role == BASE else list_files(path)


def _paths(values: dict[str, object]) -> Named:
    return {role: Path(name).expanduser() for role, name in values.items() if isinstance(name, str)}


def _from_hub(model: Model) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*DOWNLOADED, *["*.py"] * model.remote_code]

    def snapshot(*, offline: bool) -> Path:
        options = {"revision": model.revision, "allow_patterns": patterns}
        return Path(snapshot_download(model.base, local_files_only=offline, **options))  # type: ignore[call-overload]

    try:
        # A commit cannot move, so a whole copy of it needs no network.
        if re.fullmatch(r"[0-9a-f]{40}", model.revision or ""):
            try:
                require_base_files(folder := snapshot(offline=True))
                if _has_tokenizer_and_code(folder, model):
                    return folder
            except (OSError, UsageError):
                pass
        else:
            disable_progress_bars()
        return snapshot(offline=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"model.base: cannot fetch {model.base} at revision {model.revision}: {cause}"
        ) from error


def _has_tokenizer_and_code(folder: Path, model: Model) -> bool:
    has_code = not model.remote_code or any(folder.glob("*.py"))
    return has_code and (folder / "tokenizer_config.json").is_file()
