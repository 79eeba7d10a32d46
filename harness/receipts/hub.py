"""A base on the Hugging Face hub, which stays in the hub's own cache."""

import re
from importlib.util import find_spec
from pathlib import Path

from harness.config import Model
from harness.errors import UsageError
from harness.identity.base import CONFIG, DOWNLOADED, VOCABULARIES, require_base_files


def cached_snapshot(name: str, revision: str) -> Path | None:
    """Never asks the network. The folder may hold only some of the files."""
    if find_spec("huggingface_hub") is None:  # a reviewer's install
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, CONFIG, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def fetch_snapshot(model: Model, revision: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    folder = cached_snapshot(model.base, revision)
    if folder and _is_whole(folder, code=model.remote_code):
        # A commit cannot move, so a whole copy of it needs no network.
        if re.fullmatch(r"[0-9a-f]{40}", revision):
            return folder
        disable_progress_bars()
    patterns = [*DOWNLOADED, *(["*.py"] if model.remote_code else [])]
    try:
        return Path(snapshot_download(model.base, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(
            f"model.base: cannot fetch {model.base} at revision {revision}: {cause}"
        ) from error


def has_weights_and_config(folder: Path) -> bool:
    try:
        require_base_files(folder)
    except UsageError:
        return False
    return True


def _is_whole(folder: Path, *, code: bool) -> bool:
    return (
        has_weights_and_config(folder)
        and (folder / "tokenizer_config.json").is_file()
        and any((folder / name).is_file() for name in VOCABULARIES)
        and (not code or any(folder.glob("*.py")))
    )
