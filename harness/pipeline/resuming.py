"""The train stage's checkpoints: what keys them, and what its receipt says of a resumed run.

A segment is the steps that were trained on one runtime, with the same kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import asdict, evolve
from torch import Tensor

from harness.errors import HarnessError
from harness.gates.require import GATE_STAGES
from harness.identity.adapter import Note
from harness.identity.canonical import digest_value
from harness.kernels.usage import Usage
from harness.models.distributed import Team
from harness.pipeline.inputs import require_checked_launches
from harness.project.dvc_yaml import Project
from harness.project.params import flatten
from harness.receipts.codec import decode, encode
from harness.receipts.external_inputs import PLAN
from harness.receipts.findings import differences
from harness.receipts.frozen import SAME_BITS
from harness.receipts.portable import model_code
from harness.receipts.results import Segment
from harness.receipts.store import keep_receipt
from harness.recording.checkpoint_dir import checkpoint_root
from harness.recording.stage import Run
from harness.training.checkpoints import Checkpoint, Checkpoints
from harness.training.loop import State
from harness.training.snapshots import Snapshots


class Resumable:
    def __init__(
        self, run: Run[Any], team: Team, usage: Usage, note: Note, validation_rows: str | None
    ) -> None:
        """`validation_rows` is their digest."""
        self._run, self._team, self._usage = run, team, usage
        self._project, self._runtime = Project.find(), run.runtime()
        settings = asdict(run.config.train)
        looks = {
            "train.validate_every": settings.pop("validate_every"),
            "data.validation": validation_rows,
        }
        inputs = {
            "base": note.base,
            "format": note.format,
            "rows": run.inputs.artifacts["artifacts/data/train.jsonl"],
            "train": {k: v for k, v in settings.items() if f"train.{k}" not in SAME_BITS},
            "source": run.inputs.sources,
            "harness": self._runtime["packages"].get("harness"),
        }
        if run.config.data.trains_all_answers:  # the same examples, with a loss on other tokens
            inputs["data.train_on"] = run.config.data.train_on
        if run.config.runtime.portable:
            inputs["runtime.portable"] = True
        if note.family:
            inputs["model.family"] = note.family
        self._require_agreement(inputs | looks | {"runtime": self._runtime, "plan": self._plan})
        if run.config.train.is_chosen_on_validation:
            inputs |= looks
        self.checkpoints = Checkpoints(checkpoint_root(self._project), inputs)
        found = team.from_leader(self.checkpoints.open)
        self.start = found.state if found else None
        history = found.history if found else {}
        self._earlier = [*map(Segment.read, history.get("stretches", ()))]
        self._segments = self._earlier
        # Another runtime will have written over these by the time that it resumes.
        self._receipts: dict[str, str] = history.get("receipts", {})
        self._receipts |= {each.id: encode(each).decode() for each in run.upstream.values()}
        self.snapshots = Snapshots(self.checkpoints.folder, history.get("snapshots", {}))
        team.from_leader(self.snapshots.require_whole)

    def snapshot(self, step: int, state: dict[str, Tensor]) -> None:
        if self._team.leads:
            with self.checkpoints.writing():
                self.snapshots.take(step, state)

    def save(self, state: State) -> None:
        """Only steps whose kernels were proved to be the gated ones reach a checkpoint."""
        # Short steps may have left a rank with no micro-batch so far, but never the first rank.
        if self._team.leads or self._usage.calls.total():
            self._usage.require_ran(backward=True)
        require_checked_launches(self._run, self._usage.launches, self._run.config.train.precision)
        shares = self._team.gather((self._segment(len(state.steps)), state.steps[-1].link))
        if len({link for _, link in shares}) > 1:
            raise HarnessError(f"by step {len(state.steps)} the ranks hold different weights")
        self._segments = _extend(self._earlier, _combine([segment for segment, _ in shares]))
        if self._team.leads:
            stored = [segment.as_json() for segment in self._segments]
            history = {"stretches": stored, "receipts": self._receipts}
            history["snapshots"] = self.snapshots.digests
            self.checkpoints.save(Checkpoint(state, history))

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """The kernels that run inside must be gated ones too, and leave no mark in the receipt."""
        with self._usage.set_aside() as usage:
            yield
        require_checked_launches(self._run, usage.launches, self._run.config.train.precision)

    def record_segments(self) -> dict[str, Any]:
        """Gives those fields of `TrainingResults` that say where and on which kernels it ran."""
        run, segments = self._run, self._segments
        last = {"backends": segments[-1].backends, "launch_configs": segments[-1].launch_configs}
        if len(segments) == 1 and _is_alike(segments[0], self._segment(0)):
            return last
        for text in self._receipts.values():
            keep_receipt(self._project, decode(text.encode(), "a receipt in the checkpoint"))
        if run.config.runtime.portable and len({model_code(s.runtime) for s in segments}) == 1:
            return last | {"segments": segments, "backends": _combine(segments).backends}
        # An input, so that this `input_id` is not that of an unbroken run with other bits.
        resumed = {"sha256": digest_value([one.as_json() for one in segments]), "outside": True}
        run.inputs = evolve(run.inputs, artifacts=run.inputs.artifacts | {"checkpoint": resumed})
        return last | {"segments": segments, "repeatable": False}

    @property
    def _plan(self) -> str | None:
        return self._run.inputs.artifacts.get(PLAN, {}).get("sha256")

    def _segment(self, last: int) -> Segment:
        return Segment(
            first=len(self.start.steps) + 1 if self.start else 1,
            last=last,
            runtime=self._runtime,
            plan=self._plan,
            gates={stage: self._run.upstream[stage].id for stage in GATE_STAGES},
            backends=self._usage.summary(),
            launch_configs=self._usage.launches.sorted_configs(),
        )

    def _require_agreement(self, own: dict[str, Any]) -> None:
        leader, *others = map(flatten, self._team.gather(own))
        for rank, other in enumerate(others, start=1):
            if change := next(differences("", "", leader, other), None):
                raise HarnessError(
                    f"rank {rank} has another {change.name} than rank 0: "
                    f"{change.found!r}, not {change.expected!r}"
                )


def _extend(earlier: Sequence[Segment], new: Segment) -> list[Segment]:
    """A segment that goes on in the same way leaves no mark, so the receipt has the same bytes."""
    if not earlier or not _is_alike(earlier[-1], new):
        return [*earlier, new]
    return [*earlier[:-1], evolve(_combine([earlier[-1], new]), gates=new.gates)]


def _is_alike(one: Segment, other: Segment) -> bool:
    """In all that decides a step's bits, beyond the checkpoint's key."""
    backends = [{k: used.backend for k, used in each.backends.items()} for each in (one, other)]
    return (one.runtime, one.plan, backends[0]) == (other.runtime, other.plan, backends[1])


def _combine(segments: Sequence[Segment]) -> Segment:
    """Those of several ranks, or that follow each other, all alike."""
    launches: dict[str, set[str]] = {}
    for segment in segments:
        for kernel, configs in segment.launch_configs.items():
            launches.setdefault(kernel, set()).update(configs)
    return evolve(
        segments[0],
        last=segments[-1].last,
        backends={
            kernel: evolve(used, calls=sum(each.backends[kernel].calls for each in segments))
            for kernel, used in segments[0].backends.items()
        },
        launch_configs={kernel: sorted(launches[kernel]) for kernel in sorted(launches)},
    )
