"""The train stage's checkpoints: what keys them, and what its receipt says of a resumed run."""

from typing import Any

from attrs import asdict, evolve

from harness.errors import HarnessError
from harness.gates.require import GATE_STAGES
from harness.identity.canonical import digest_value
from harness.kernels.binding import Usage
from harness.models.distributed import Team
from harness.pipeline.inputs import require_cleared_launches
from harness.project.dvc_yaml import Project
from harness.project.params import flatten
from harness.receipts.codec import decode, encode
from harness.receipts.external_inputs import PLAN
from harness.receipts.findings import differences
from harness.receipts.frozen import SAME_BITS
from harness.receipts.store import keep_receipt
from harness.recording.checkpoint_dir import checkpoint_root
from harness.recording.stage import Run
from harness.training.checkpoints import Checkpoint, Checkpoints
from harness.training.loop import State
from harness.training.segments import Stretch, combine, extend, manner


class Resumable:
    def __init__(self, run: Run[Any], team: Team, usage: Usage, trains_on: dict[str, Any]) -> None:
        """`trains_on` identifies the base, the rows and their format."""
        self._run, self._team, self._usage = run, team, usage
        self._project, self._runtime = Project.find(), run.runtime()
        settings = asdict(run.config.train)
        inputs = trains_on | {
            "train": {k: v for k, v in settings.items() if f"train.{k}" not in SAME_BITS},
            "source": run.inputs.sources,
            "harness": self._runtime["packages"].get("harness"),
        }
        self._require_agreement(inputs | {"runtime": self._runtime, "plan": self._plan})
        self.checkpoints = Checkpoints(checkpoint_root(self._project), inputs)
        found = team.from_leader(self.checkpoints.open)
        self.start = found.state if found else None
        self._earlier: list[Stretch] = found.history["stretches"] if found else []
        self._stretches = self._earlier
        # Another runtime will have written over these by the time that it resumes.
        self._receipts: dict[str, str] = found.history["receipts"] if found else {}
        self._receipts |= {each.id: encode(each).decode() for each in run.upstream.values()}

    def save(self, state: State) -> None:
        """Only steps whose kernels were proved to be the gated ones reach a checkpoint."""
        self._usage.require_ran(backward=True)
        require_cleared_launches(self._run, self._usage.launches, self._run.config.train.precision)
        shares = self._team.gather((self._stretch(len(state.steps)), state.steps[-1].link))
        if len({link for _, link in shares}) > 1:
            raise HarnessError(f"by step {len(state.steps)} the ranks hold different weights")
        self._stretches = extend(self._earlier, combine([stretch for stretch, _ in shares]))
        if self._team.leads:
            history = {"stretches": self._stretches, "receipts": self._receipts}
            self.checkpoints.save(Checkpoint(state, history))

    def report(self) -> None:
        run, stretches = self._run, self._stretches
        run.report(**{key: stretches[-1][key] for key in ("backends", "launch_configs")})
        if len(stretches) == 1 and manner(stretches[0]) == manner(self._stretch(0)):
            return
        run.report(stretches=stretches, repeatable=False)
        # An input, so that this `input_id` is not that of an unbroken run with other bits.
        resumed = {"sha256": digest_value(stretches), "outside": True}
        run.inputs = evolve(run.inputs, artifacts=run.inputs.artifacts | {"checkpoint": resumed})
        for text in self._receipts.values():
            keep_receipt(self._project, decode(text.encode(), "a receipt in the checkpoint"))

    @property
    def _plan(self) -> str | None:
        return self._run.inputs.artifacts.get(PLAN, {}).get("sha256")

    def _stretch(self, last: int) -> Stretch:
        return {
            "first": len(self.start.steps) + 1 if self.start else 1,
            "last": last,
            "runtime": self._runtime,
            "plan": self._plan,
            "gates": {stage: self._run.upstream[stage].id for stage in GATE_STAGES},
            "backends": self._usage.summary(),
            "launch_configs": self._usage.launches.sorted_configs(),
        }

    def _require_agreement(self, own: dict[str, Any]) -> None:
        leader, *others = map(flatten, self._team.gather(own))
        for rank, other in enumerate(others, start=1):
            if change := next(differences("", "", leader, other), None):
                raise HarnessError(
                    f"rank {rank} has another {change.name} than rank 0: "
                    f"{change.found!r}, not {change.expected!r}"
                )
