"""Find the base, in a folder or at a commit on the hub, and the tokenizer for an adapter."""

import re
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.config import TINY, Model
from harness.data.tokens import TOKENIZER_FILE, has_tokenizer, identify_tokenizer
from harness.errors import UsageError
from harness.identity.adapter import read_adapter_config, read_note
from harness.identity.base import CONFIG
from harness.project.hub import fetch_snapshot
from harness.receipts import external_inputs
from harness.receipts.results import BaseName

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@frozen
class BaseSource:
    folder: Path
    name: str
    snapshot: Path | None = None
    """For a base on the hub: its commit's folder in the cache, which may hold other files too."""

    @property
    def as_input(self) -> dict[str, Path]:
        """Under the pipeline's role only a base's own files are digested, whatever is cached."""
        return {external_inputs.BASE if self.snapshot else "base": self.folder}

    def describe(self) -> BaseName:
        return BaseName(name=self.name, revision=self.snapshot.name if self.snapshot else None)

    def label(self, model: Any) -> None:
        """So that `install_adapter` can compare the name and the commit with the adapter's."""
        if self.snapshot:
            model.name_or_path = str(self.snapshot)


def find_base(given: str | Path, revision: str | None, adapter: Path) -> BaseSource:
    """With no revision, a hub name means the one that the adapter names, or else `main`."""
    name, path = str(given), Path(given)
    if revision is None and path.is_dir():
        return BaseSource(path, path.resolve().name)
    if revision is None:
        config = {} if path.exists() else read_adapter_config(adapter)
        is_its_own = config.get("base_model_name_or_path") == name and len(path.parts) <= 2
        is_on_hub = _HUB_NAME.fullmatch(name) and not path.parent.exists()
        if path.exists() or not (is_on_hub or (is_its_own and len(path.parts) == 1)):
            raise UsageError(f"--base: there is no folder {path}; for a hub name, give --revision")
        revision = str((is_its_own and config.get("revision")) or "main")
    elif path.exists() or name == TINY or not (name and revision):
        raise UsageError(f"--revision takes a commit, branch or tag of a hub name, not of {name!r}")
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = fetch_snapshot(Model(base=name, revision=revision), revision)
    except UsageError as error:
        cause = str(error).removeprefix(f"{external_inputs.BASE}: ")
        raise UsageError(f"--base: there is no folder {name}, and on the hub: {cause}") from error
    cached = try_to_load_from_cache(name, CONFIG, revision=revision)
    if not isinstance(cached, str):
        raise UsageError(f"cannot tell which commit of {name} is {revision}: give it in --revision")
    return BaseSource(folder, name, Path(cached).parent)


def find_tokenizer(base: Path, adapter: Path, given: Path | None) -> Path:
    """The one that the adapter notes, or else its own, which training may have changed."""
    if not given and (trained := read_note(adapter).base.get("tokenizer")):
        for place in filter(has_tokenizer, (base, adapter, adapter / TOKENIZER_FILE)):
            if identify_tokenizer(place) == trained:
                return place
    for place in filter(has_tokenizer, [given] if given else [adapter, base]):
        return place
    where = f"at {given}" if given else f"in {adapter} or {base}"
    raise UsageError(f"there is no tokenizer {where}: name its file or folder with --tokenizer")
