"""DVC does not rerun on an undeclared import, so a stage may not make one."""

import site
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from harness.errors import HarnessError
from harness.receipts.project import Project

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def belongs_to(project: Project, file: Path) -> bool:
    """Inside the project, and not in a Python installation that happens to lie there."""
    if not file.is_relative_to(project.root):
        return False
    prefixes = map(Path, (sys.prefix, sys.base_prefix, site.getuserbase()))
    installations = [prefix for prefix in prefixes if not project.root.is_relative_to(prefix)]
    return _INSTALL_FOLDERS.isdisjoint(file.relative_to(project.root).parts) and not any(
        file.is_relative_to(prefix) for prefix in installations
    )


def require_declared_imports(
    project: Project, stage: str, covered: Collection[str], packages: Collection[str] = ()
) -> None:
    """`packages` are in the receipt's runtime by their content, wherever they lie."""
    undeclared = set()
    for module, file in _imported_files():
        if module.partition(".")[0] in packages and _source_name(module, file) not in covered:
            continue
        if belongs_to(project, file):
            if project.relative(file) not in covered:
                undeclared.add(project.relative(file))
        elif (twin := _source_name(module, file)) in covered:
            raise HarnessError(
                f"{twin} is a dep, but {module} was imported from {file}; start the stage with "
                "`python -m` in the project, so that the recorded code is the code that runs"
            )
    if undeclared:
        lines = "".join(f"\n      - {name}" for name in sorted(undeclared))
        raise HarnessError(
            f"it imported code that its deps do not cover. In dvc.yaml, add to the deps of "
            f"{stage}:{lines}"
        )


def _imported_files() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        # Lazy modules answer any attribute, and torch.ops claims a file that does not exist.
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if name in ("__main__", "__mp_main__"):
            name = getattr(names.get("__spec__"), "name", name)
        if isinstance(file, str) and Path(file).is_file():
            yield name, Path(file).parent.resolve() / Path(file).name


def _source_name(module: str, file: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")
