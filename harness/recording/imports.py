"""DVC does not rerun on an undeclared import, so a stage may not make one."""

import contextlib
import functools
import marshal
import os
import site
import struct
import sys
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import cache_from_source
from pathlib import Path

from harness.errors import HarnessError
from harness.project.dvc_yaml import Declaration, Project

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def belongs_to(project: Project, file: Path) -> bool:
    """Inside the project, and not in a Python installation that happens to lie there."""
    return file.is_relative_to(project.root) and not is_installed(project, file)


def is_installed(project: Project, file: Path) -> bool:
    """Or compiled by an installed package, into its cache."""
    if _is_in_a_compilers_cache(file):
        return True
    inside = file.is_relative_to(project.root)
    if not _INSTALL_FOLDERS.isdisjoint(file.parts[len(project.root.parts) * inside :]):
        return True
    if not inside and any(file.is_relative_to(folder) for folder in _pip_targets(*sys.path)):
        return True
    prefixes = map(Path, (sys.prefix, sys.base_prefix, site.getuserbase()))
    # A project may itself lie in an installation's folder, as under /usr/src.
    return any(
        file.is_relative_to(prefix) and not (inside and project.root.is_relative_to(prefix))
        for prefix in prefixes
    )


def _is_in_a_compilers_cache(file: Path) -> bool:
    named = filter(None, map(os.environ.get, ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")))
    is_default = any(part == ".triton" or part.startswith("torchinductor_") for part in file.parts)
    return is_default or any(file.is_relative_to(Path(folder).resolve()) for folder in named)


@functools.cache
def _pip_targets(*folders: str) -> list[Path]:
    """Those of the folders that `pip install --target` has filled."""
    return [Path(folder).resolve() for folder in folders if any(Path(folder).glob("*.dist-info"))]


def modules_from_elsewhere(project: Project, packages: Collection[str]) -> list[str]:
    """Imported from neither the project nor an installation, as through PYTHONPATH."""
    installed = functools.cache(lambda folder: is_installed(project, folder))
    found = {
        package
        for module, file in _imported_files()
        if (package := module.partition(".")[0]) not in packages
        and not package.startswith("_")  # as torch names a module that it generates
        and not (file.is_relative_to(project.root) or installed(file.parent))
    }
    return sorted(found - sys.stdlib_module_names)


def require_declared_imports(
    project: Project,
    declared: Declaration,
    covered: Collection[str],
    packages: Collection[str] = (),
) -> None:
    """`packages` are in the receipt's runtime by their content, wherever they lie."""
    undeclared = set()
    for module, file in _imported_files():
        if module.partition(".")[0] in packages and _source_name(module, file) not in covered:
            continue
        if belongs_to(project, file):
            if project.relative(file) not in covered:
                undeclared.add(project.relative(file))
        elif (dep := _source_name(module, file)) in covered:
            raise HarnessError(
                f"{dep} is a dep, but {module} was imported from {file}; start the stage with "
                "`python -m` in the project, so that the recorded code is the code that runs"
            )
    if undeclared:
        raise HarnessError(
            f"it imported code that its deps do not cover. {declared.deps_to_add(undeclared)}"
        )


def require_loaded_as_on_disk(project: Project, sources: Collection[str]) -> None:
    """Imports come before the first digest, and Python trusts bytecode by size and mtime alone."""
    started = _process_start_ns()
    for _, file in _imported_files():
        if not belongs_to(project, file) or (name := project.relative(file)) not in sources:
            continue
        if file.stat().st_ctime_ns > started:
            raise HarnessError(f"{name} changed after this process began; run the stage again")
        require_fresh_bytecode(project, name)


def require_fresh_bytecode(project: Project, name: str) -> None:
    if name.endswith(".py") and _drop_misleading_bytecode(project.root / name):
        raise HarnessError(f"Python ran outdated bytecode for {name}; run the stage again")


@functools.cache
def _process_start_ns() -> int:
    """Never earlier than the truth, so that a file from before the start is never refused."""

    def start_ticks(task: str) -> int:
        return int(Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()[19])

    age = time.thread_time_ns()
    # Sandboxes disagree on the clock of these ticks, so a new thread tells the present in them.
    with contextlib.suppress(OSError), ThreadPoolExecutor(1) as pool:
        ticks = pool.submit(start_ticks, "thread-self").result() - start_ticks("self")
        age = max(age, (ticks - 1) * 10**9 // os.sysconf("SC_CLK_TCK"))
    return time.time_ns() - age


def _drop_misleading_bytecode(source: Path) -> bool:
    cached, stat = Path(cache_from_source(str(source))), source.stat()
    if not cached.is_file() or cached.stat().st_mtime_ns > stat.st_ctime_ns:
        return False
    content = cached.read_bytes()
    if content[4:16] != struct.pack("<3I", 0, int(stat.st_mtime) % 2**32, stat.st_size % 2**32):
        return False
    if marshal.loads(content[16:]) == compile(
        source.read_bytes(), source, "exec", dont_inherit=True
    ):
        return False
    cached.unlink(missing_ok=True)
    return True


def _imported_files() -> Iterator[tuple[str, Path]]:
    # Thousands of modules lie in a few hundred folders.
    resolve = functools.cache(lambda folder: Path(folder).resolve())
    for name, module in list(sys.modules.items()):
        # Lazy modules answer any attribute, and torch.ops claims a file that does not exist.
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if name in ("__main__", "__mp_main__"):
            name = getattr(names.get("__spec__"), "name", name)
        if isinstance(file, str) and os.path.isfile(file):  # noqa: PTH113 - strings are faster
            folder, last = os.path.split(file)
            yield name, resolve(folder) / last


def _source_name(module: str, file: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")
