"""The results of an export, and of the check of a server."""

from attrs import frozen

from harness.receipts.results import Result, Unchecked


@frozen(kw_only=True)
class Flipped(Result):
    """The rows whose prediction is not the adapted-native one."""

    changed: int
    gained: int
    lost: int
    ids: list[str]
    """Of the first hundred."""


@frozen(kw_only=True)
class ExportCheck(Result):
    format: str
    quantize: str | None = None
    files: dict[str, dict[str, str]]
    """The digests of each, by its name in the folder."""
    folder: str
    """The digest of them all."""
    consumer: dict[str, str]
    """The version of each program that quantized or scored the files."""
    flipped: Flipped
    drops: dict[str, float | Unchecked]
    max_drop: float | Unchecked
    divergence: float | Unchecked
    bound: float | Unchecked
    first_token_bound: float | Unchecked
    questions: str | None = None
    """The file of test rows in tokens. A classifier has none."""
    max_new_tokens: int | None = None
    notes: list[str]

    def part_with(self, digest: str) -> str | None:
        """The name of this file, if it is one of ours that holds none of the adapter."""
        for name, digests in self.files.items():
            is_adapted = name.endswith((".gguf", ".safetensors")) and name != "base.gguf"
            if digest in digests.values() and not is_adapted:
                return name
        return None


@frozen(kw_only=True)
class ServerCheck(Result):
    url: str
    model: str
    server: str
    version: str | None = None
    export: str
    outcome: str
    rows: list[str]
    divergence: float | Unchecked | None = None
    base_divergence: float | Unchecked | None = None
    bound: float | Unchecked | None = None
    visible_scale: float | Unchecked | None = None
    """The largest scale under 1 at which the adapter is sure to be beyond the bound."""
    faults: dict[str, str]
    doubts: list[str]
    notes: list[str]
    flipped: Flipped | None = None
    drops: dict[str, float | Unchecked] | None = None
