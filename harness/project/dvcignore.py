"""The files that DVC leaves out of a folder: it neither hashes nor brings them."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.errors import UsageError


def dvc_root(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if (above / ".dvc").is_dir()), None)


@frozen(slots=False)
class DvcIgnore:
    root: Path

    def ignores(self, file: Path) -> bool:
        return self._ask(lambda rules: rules.is_ignored_file(str(file)))

    def walk(self, folder: Path) -> list[Path]:
        """The files that DVC hashes: it does not follow a link to a folder."""
        return self._ask(lambda rules: list(map(Path, rules.find(rules.fs, str(folder)))))

    def _ask(self, question: Any) -> Any:
        try:
            return question(self._rules)
        except ValueError as error:
            raise UsageError(f"cannot read a .dvcignore file: {error}") from error

    @functools.cached_property
    def _rules(self) -> Any:
        # The import is slow, and would leave the caller's streams wrapped by colorama.
        with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
            from dvc.fs import localfs
            from dvc.ignore import DvcIgnoreFilter

        return DvcIgnoreFilter(localfs, str(self.root))
