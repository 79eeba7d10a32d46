"""DVC's cache and remote. DVC is slow to import, so that waits until an object is asked for."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import define

from harness.errors import CannotTell
from harness.project.dvcignore import dvc_root

_MD5 = re.compile(r"[0-9a-f]{32}(\.dir)?")


@define(slots=False)
class Stores:
    root: Path
    remote_name: str | None = None

    def cached(self, md5: str) -> Path | None:
        caches = self._caches() if _MD5.fullmatch(md5) else ()
        return next(filter(Path.is_file, (Path(cache.oid_to_path(md5)) for cache in caches)), None)

    @staticmethod
    def listing(path: Path | None) -> dict[str, str] | None:
        """The MD5 of each file in a folder, from the object that DVC stores for it."""
        try:
            entries = json.loads(path.read_bytes()) if path else None
            return entries and {str(entry["relpath"]): str(entry["md5"]) for entry in entries}
        except (ValueError, KeyError, TypeError):
            return None

    def everything_cached(self) -> Iterator[Path]:
        for cache in self._caches():
            files = (md5 for md5 in cache.all() if _MD5.fullmatch(md5) and ".dir" not in md5)
            yield from (Path(cache.oid_to_path(md5)) for md5 in files)

    def in_remote(self, md5: str) -> bool:
        try:
            return bool(
                _MD5.fullmatch(md5) and self._remote is not None and self._remote.exists(md5)
            )
        except Exception as error:  # each kind of remote has errors of its own
            raise CannotTell(f"DVC's remote cannot be read: {error}") from error

    def download(self, md5: str, folder: Path) -> Path | None:
        if not self.in_remote(md5):
            return None
        try:
            self._remote.fs.get_file(self._remote.oid_to_path(md5), str(folder / md5))
        except Exception as error:
            raise CannotTell(f"cannot download from DVC's remote: {error}") from error
        return folder / md5

    @functools.cached_property
    def _dvc_folder(self) -> Path | None:
        return top / ".dvc" if (top := dvc_root(self.root)) else None

    @functools.cached_property
    def _config(self) -> Any:
        from dvc.config import Config

        return Config(str(self._dvc_folder))

    def _caches(self) -> Iterator[Any]:
        """The default cache, then one that the config names. `Repo` would write in the project."""
        if self._dvc_folder is None:
            return
        yield _open_cache(self._dvc_folder / "cache")
        try:
            folder = self._config["cache"].get("dir")
        except Exception as error:
            raise CannotTell(f"DVC's config cannot be read: {error}") from error
        if folder:
            yield _open_cache(Path(folder))

    @functools.cached_property
    def _remote(self) -> Any:
        if self._dvc_folder is None or not (self.remote_name or self._config["core"].get("remote")):
            return None
        from dvc.repo import Repo

        with Repo(str(self._dvc_folder.parent)) as repo:
            return repo.cloud.get_remote_odb(self.remote_name)


@functools.cache
def _open_cache(folder: Path) -> Any:
    from dvc.cachemgr import CacheManager
    from dvc.fs import localfs
    from dvc_data.hashfile.db import get_odb

    return get_odb(localfs, str(folder / CacheManager.FILES_DIR / "md5"), read_only=True)
