"""A run that is being recorded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from attrs import define, field

from harness.config.structuring import upgrade_advice
from harness.errors import UsageError
from harness.identity.canonical import jsonable
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.receipts.receipt import Digests, Inputs, Receipt
from harness.receipts.redaction import redact

ConfigT = TypeVar("ConfigT")
MeasureRuntime = Callable[[], dict[str, Any]]


@define
class Run(Generic[ConfigT]):
    """What the work of a stage sees."""

    config: ConfigT
    upstream: dict[str, Receipt]
    inputs: Inputs
    """As digested before the work began."""
    runtime: MeasureRuntime
    """The runtime, with the numeric settings that the work has made by now."""
    _measure_again: MeasureRuntime
    """As `runtime`, but it also looks at the packages' files anew, which takes longer."""
    _project: Project
    _declared: Declaration
    results: dict[str, Any] = field(factory=dict)
    receipt: Receipt | None = None
    """Once it is written."""
    lock: int | None = None
    outside: dict[str, Path] = field(factory=dict)
    """Where each input that is named by its role lies."""
    annotated: dict[str, Digests] = field(factory=dict)
    """Further outputs, or further annotations of the declared ones."""
    omitted: dict[str, list[str]] = field(factory=dict)
    """For the receipt's field of that name."""
    _old: dict[str, str] = field(factory=dict)
    """The stamps of the files that lay among the outs before the work."""

    def input(self, path: str | Path) -> Path:
        """A path to read, relative to the working directory. The deps must cover it."""
        name = self._project.relative(path)
        if not is_within(name, self._declared.deps):
            raise self._undeclared(f"{name} is read", "deps")
        return Path(path).absolute()

    def output(self, path: str | Path) -> Path:
        """A path to write, with its folder made. The outs must cover it."""
        name = self._project.relative(path)
        if not is_within(name, self._declared.file_outs):
            raise self._undeclared(f"{name} is written", "outs")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).absolute()

    def report(self, **results: Any) -> None:
        """Put JSON values into the receipt's results."""
        self.results |= redact(jsonable(results))

    def _undeclared(self, use: str, kind: str) -> UsageError:
        advice = upgrade_advice(type(self.config))
        return UsageError(f"{use}, but is not among the stage's {kind} in dvc.yaml{advice}")
