"""Installed packages by version and content: people patch fla in place."""

from collections.abc import Iterable, Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from harness.identity.cache import remembered
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file, on_all_cores, walk_files

MODEL_PACKAGES = ("numpy", "peft", "safetensors", "tokenizers", "torch", "transformers")
KERNEL_PACKAGES = ("causal_conv1d", "fla", "flash_attn", "flash_qla", "tilelang", "triton")
QLORA_PACKAGES = ("bitsandbytes",)
ALL_PACKAGES = MODEL_PACKAGES + KERNEL_PACKAGES + QLORA_PACKAGES
DISTRIBUTIONS = {"fla": ("fla-core", "flash-linear-attention")}
"""Where a package's distribution is not named as it is imported."""
_LARGE = 1 << 20


def describe_packages(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Those of the packages that are installed, found without importing them."""
    return {
        name: {"version": package_version(name), "sha256": digest_package(locations)}
        for name in sorted(names)
        if (locations := package_locations(name))
    }


def package_locations(name: str) -> list[str]:
    spec = find_spec(name)
    if spec is None:
        return []
    # Once imported, transformers gives its folder as a Path.
    return list(map(str, spec.submodule_search_locations or filter(None, [spec.origin])))


def package_version(name: str) -> str:
    for distribution in DISTRIBUTIONS.get(name, (name,)):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "unknown"


def digest_package(locations: Sequence[str]) -> str:
    files: dict[str, str] = {}
    # Where a package spans folders, the first one wins an import.
    for location in reversed(locations):
        if Path(location).is_dir():
            files |= {file[len(location) + 1 :]: file for file in walk_files(location)}
        else:
            files[Path(location).name] = location

    def read_all() -> str:
        paths = {name: Path(file) for name, file in files.items()}
        large = {name: path for name, path in paths.items() if path.stat().st_size > _LARGE}
        # On small files, threads would only wait for each other's turn with the interpreter.
        small = {name: digest_file(path) for name, path in paths.items() if name not in large}
        return digest_value(small | on_all_cores(digest_file, large))

    return remembered(f"package {list(locations)}", sorted(files.values()), read_all)
