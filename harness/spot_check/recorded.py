"""A committed training, from its receipt. Each of its files is checked before it is read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from attrs import define, field

from harness.config import TINY
from harness.errors import CannotTell, HarnessError, UsageError
from harness.pipeline.training_setup import Config
from harness.project.dvc_yaml import Project, is_within
from harness.project.hub import fetch_snapshot
from harness.receipts import external_inputs
from harness.receipts.external_inputs import BASE, CHAT_TEMPLATE, PLAN, identity_of
from harness.receipts.receipt import Receipt
from harness.review.reading import files_of
from harness.review.restore.get import locate, locate_role
from harness.review.storage.fetch import Fetcher
from harness.review.storage.history import HistoryEntry


@define
class Recorded:
    """It serves as the `Inputs` of a stage."""

    config: Config
    _project: Project
    _fetcher: Fetcher
    _seen: HistoryEntry
    outside: dict[str, Path] = field(factory=dict)

    def __attrs_post_init__(self) -> None:
        """Two names for one place would let one file be checked, and another be used."""
        files = (*self.receipt.inputs.artifacts, *self.receipt.outputs)
        names = sorted(name.split("/") for name in files)
        for name, following in zip(names, [*names[1:], []], strict=True):
            if {"", "."} & {*name} or following[: len(name)] == name:
                raise HarnessError(
                    f"the receipt names {'/'.join(name)} twice, or in a roundabout way"
                )

    @property
    def receipt(self) -> Receipt:
        return self._seen.receipt

    def input(self, path: str | Path) -> Path:
        """A file or a folder that the run read or wrote, with only its recorded files."""
        files = {n: d for n, d in files_of(self.receipt).items() if is_within(n, [str(path)])}
        if not files:
            raise CannotTell(f"the receipt has no record of {path}")
        root = self._fetcher.scratch / "recorded"
        for name, digests in files.items():
            if not (link := root / name).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self._locate(name, str(digests.get("sha256"))).absolute())
        return root / path

    def find_outside(self, base: Path | None) -> None:
        """`base` is where the checker has the pretrained base."""
        config = self.config
        if base and config.model.base == TINY:
            raise UsageError("--base is for a pretrained base, and this run trained the tiny one")
        named = {PLAN: config.kernels.plan, CHAT_TEMPLATE: config.data.chat_template}
        named[BASE] = None if config.model.base == TINY else config.model.base
        for role in filter(named.get, named):
            if role not in self.receipt.roles:
                raise CannotTell(f"the receipt has no digest of {role}")
            places = [base] if base and role == BASE else self._places(role)
            self.outside[role] = self._first_as_recorded(role, filter(None, places))

    def _locate(self, name: str, sha256: str) -> Path:
        if found := locate(self._fetcher, self._seen, name, sha256):
            return found
        raise CannotTell(
            f"{name} is not in the tree, git, DVC's cache or remote as the receipt has it: "
            "ask whoever ran it to `dvc push`"
        )

    def _places(self, role: str) -> Iterator[Path | None]:
        if declared := self._project.stages.get(self.receipt.stage):
            with contextlib.suppress(UsageError):  # today's params may name anything
                yield external_inputs.find_external(self._project, declared, role)[1]
        if role == BASE and (revision := self.config.model.revision):
            try:
                yield fetch_snapshot(self.config.model, revision)
            except UsageError as error:
                raise CannotTell(f"{error}; or name the base's folder with --base") from error
        else:
            yield locate_role(self._fetcher, self._seen, role)

    def _first_as_recorded(self, role: str, places: Iterator[Path]) -> Path:
        problem = "was not found"
        for place in places:
            try:
                digests = external_inputs.identify_external(role, place)
            except UsageError as error:
                problem = f"cannot be read ({error})"
                continue
            if identity_of(digests) == identity_of(self.receipt.roles[role]):
                return place
            problem = f"is not the one at {place}"
        remedy = "name its folder with --base" if role == BASE else "bring it back"
        raise CannotTell(f"the {role} of the receipt {problem}: {remedy}")
