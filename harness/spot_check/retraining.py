"""A recorded training's model and rows, and the comparisons of its files with what they give."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from harness.errors import HarnessError
from harness.identity.adapter import ADAPTER_NOTE, digest_adapter
from harness.identity.artifacts import identify
from harness.identity.packages import package_version
from harness.identity.weights import describe_tensors, locate_tensors
from harness.kernels.usage import Usage
from harness.models.distributed import ALONE
from harness.pipeline import inputs, training_setup
from harness.project.dvc_yaml import is_within
from harness.project.layout import ADAPTER, SNAPSHOTS, STEPS
from harness.project.params import flatten
from harness.receipts.findings import Finding, differences
from harness.receipts.receipt import Receipt
from harness.spot_check.claims import Steps
from harness.spot_check.intervals import Interval
from harness.spot_check.recorded import Recorded
from harness.training.chain import Step, step_line
from harness.training.graphs import graphs_of
from harness.training.loop import State, train_lora
from harness.training.lora import trainable
from harness.training.snapshots import snapshot_name


class Retraining:
    def __init__(self, run: Recorded) -> None:
        self._run, self._stage, self._form = run, run.receipt.stage, inputs.row_format(run)
        note, encoded = training_setup.training_rows(run, ALONE, self._form)
        self.rows, self._truncated = encoded.rows, encoded.truncated
        _, self._note, self._model = training_setup.adapt_base(run, note, self.rows)
        self._start = parameters_to_vector(trainable(self._model).values()).detach().cpu()

    def bound(self) -> AbstractContextManager[Usage]:
        return training_setup.bound(self._run, ALONE, self._model, self.rows)

    def check_start(self) -> Iterator[Finding]:
        if _differing(self._snapshot(0), {"weights": self._start}):
            yield Finding("start", self._stage, _path(0), self._run.config.train.seed)

    def check_adapter(self, step: int, scratch: Path) -> Iterator[Finding]:
        """The snapshot is saved as an adapter, and each file of that must be the receipt's."""
        tensors, receipt = list(trainable(self._model).values()), self._run.receipt
        vector_to_parameters(self._snapshot(step)["weights"].to(tensors[0].device), tensors)
        training_setup.save(self._run, self._model, self._note, self._form, scratch)
        ours = {f"{ADAPTER}/{file.name}": identify(file) for file in scratch.iterdir()}
        theirs = {name: d for name, d in receipt.outputs.items() if is_within(name, [ADAPTER])}
        by_bytes = ({name: d["sha256"] for name, d in side.items()} for side in (theirs, ours))
        changed = [change.name for change in differences("", "", *by_bytes)]
        details = {"parts": [name.removeprefix(f"{ADAPTER}/") for name in changed]}
        libraries = _other_libraries(receipt)
        if any(not libraries or name.endswith((".safetensors", ADAPTER_NOTE)) for name in changed):
            yield Finding("kept-step", self._stage, ADAPTER, step, details=details)
            return
        if changed:
            yield Finding("other-libraries", self._stage, ADAPTER, None, libraries, details)
        # Other commands take the receipt's word for these.
        yield from self._compare(theirs, **{k: v for k, v in ours.items() if k not in changed})
        yield from self._compare(
            receipt.results,
            adapter=digest_adapter(scratch),
            base=self._note.base,
            format=self._note.format,
            rows=len(self.rows),
            truncated=self._truncated,
        )

    def replay(self, interval: Interval, steps: Steps, usage: Usage) -> Iterator[Finding]:
        (first, last), train, end = interval, self._run.config.train, dict[str, Tensor]()
        details: dict[str, Any] = {"interval": [first, last]}
        # Of the earlier steps, the chain needs the count and the last link.
        earlier = [
            Step(number, math.nan, math.nan, line.rpartition(",")[2])
            for number, line in enumerate(steps.lines[:first], start=1)
        ]
        expected = self._snapshot(last)
        again = train_lora(
            self._model,
            self.rows,
            train,
            start=State(earlier, self._snapshot(first)),
            stop=last,
            snapshot=lambda _, state: end.update(state),
            graphs=graphs_of(self._model, usage) if train.graphs else None,
        )
        for step, line in zip(again[first:], steps.lines[first:last], strict=True):
            if step_line(step) != line:
                details["step"] = step.number
                yield Finding("interval", self._stage, STEPS, line, step_line(step), details)
                return
        if last == len(steps.lines):
            yield from self._compare(self._run.receipt.results, final_loss=round(again[-1].loss, 6))
        if parts := _differing(expected, end):
            details |= {"step": last, "parts": parts}
            yield Finding("interval", self._stage, _path(last), details=details)

    def _compare(self, said: Mapping[str, Any], **found: Any) -> Iterator[Finding]:
        return differences("claim", self._stage, {key: said.get(key) for key in found}, found)

    def _snapshot(self, step: int) -> dict[str, Tensor]:
        path, vector = self._run.input(_path(step)), [len(self._start)]
        # AdamW has no state before its first step.
        moments = {"exp_avg": vector, "exp_avg_sq": vector, "step": []} if step else {}
        wanted = {name: ("F32", shape) for name, shape in ({"weights": vector} | moments).items()}
        if {name: (t.dtype, t.shape) for name, t in locate_tensors([path]).items()} != wanted:
            raise HarnessError(f"{_path(step)} does not have the tensors that its params train")
        return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _other_libraries(receipt: Receipt) -> str:
    """Of those that write an adapter's files. Only a portable run is checked under others."""
    recorded = flatten(receipt.inputs.runtime)
    names = ("peft", "tokenizers", "transformers")
    return ", ".join(
        n for n in names if recorded.get(f"packages.{n}.version") != package_version(n)
    )


def _path(step: int) -> str:
    return f"{SNAPSHOTS}/{snapshot_name(step)}"


def _differing(recorded: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> list[str]:
    pair = (describe_tensors({k: t.cpu() for k, t in side.items()}) for side in (recorded, found))
    return [change.name for change in differences("", "", *pair)]
