"""The validation loss during a training, and what is chosen by it: when to stop, what to keep."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path

from attrs import evolve, field, frozen
from torch import Tensor
from tqdm import tqdm

from harness.data.progress import progress
from harness.data.rows import Row
from harness.errors import HarnessError, UsageError
from harness.models.distributed import ALONE, Team
from harness.models.heads import ModelWithHead
from harness.receipts.results import ValidationResults
from harness.training.batching import in_order, split
from harness.training.chain import Step
from harness.training.config import Train
from harness.training.step import count_present_labels, loss_alone

logger = logging.getLogger(__name__)


@frozen
class Curve:
    """What a checkpoint holds of the validation so far."""

    rows: str
    """The digest of the rows that these losses are of."""
    losses: Mapping[int, float] = field(factory=dict)
    """By step."""
    best_weights: Tensor | None = None
    """Only if they are to be kept."""

    @property
    def best_step(self) -> int:
        """The earliest, in a tie."""
        return min(self.losses, key=lambda step: (self.losses[step], step))

    @property
    def since_best(self) -> int:
        best = self.best_step if self.losses else 0
        return sum(step > best for step in self.losses)


class Validation:
    def __init__(
        self,
        rows: Sequence[Row],
        digest: str,
        config: Train,
        team: Team = ALONE,
        uncounted: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """The loss is taken inside `uncounted`, which keeps its kernel calls out of a receipt."""
        if not any(count_present_labels([row]).total() for row in rows):
            raise UsageError(
                "train.validate_every: no validation row has a label that the training rows have"
            )
        self.curve = Curve(digest)
        self._rows, self._config, self._team, self._uncounted = rows, config, team, uncounted

    @property
    def is_out_of_patience(self) -> bool:
        return self.curve.since_best >= (self._config.patience or math.inf)

    def resume(self, curve: Curve | None) -> None:
        """Rows that choose are in the checkpoint's key. Those that do not may have changed."""
        if curve and curve.rows == self.curve.rows:
            self.curve = curve
        elif curve:
            self._log("the validation rows have changed, so their curve starts here")

    def is_due(self, number: int, last: int) -> bool:
        return self._is_on_schedule(number, last) and number not in self.curve.losses

    def would_keep(self, number: int) -> bool:
        """Are this step's weights the ones to keep, unless a better step comes?"""
        return self.curve.best_weights is not None and self.curve.best_step == number

    def look(self, model: ModelWithHead, weights: Tensor, number: int) -> None:
        with self._uncounted():
            loss = self.loss(model)
        if not math.isfinite(loss):
            raise HarnessError(f"after step {number} the validation loss is not finite")
        curve = evolve(self.curve, losses={**self.curve.losses, number: loss})
        best = curve.best_step
        if best == number and self._config.select == "best":
            curve = evolve(curve, best_weights=weights.to("cpu", copy=True))
        self.curve = curve
        lowest = "so far" if best == number else f"was {curve.losses[best]:.4g}, at step {best}"
        self._log(f"step {number}: validation loss {loss:.4g} (the best {lowest})")

    def loss(self, model: ModelWithHead) -> float:
        """The training's own loss, as if all the validation rows were one step."""
        team, config = self._team, self._config
        steps = progress(
            "validation", in_order(len(self._rows), config), unit=" batches", disable=not team.leads
        )
        parts = (part for step in steps for part in split([self._rows[i] for i in step], config))
        own = [
            loss_alone(model, part, self._counts, packed=config.packing)
            for part in islice(parts, team.rank, None, team.size)
        ]
        shares = team.gather([float(loss) for loss in own])
        # An exact sum, which has the same bits in any order.
        return math.fsum(loss for share in shares for loss in share)

    def conclude(self, weights: Tensor, done: int, planned: int) -> None:
        """Leave the model with the weights to keep."""
        if done < planned:
            self._log(
                f"stopping after step {done} of {planned}, by train.patience: "
                f"the validation loss has not improved since step {self.curve.best_step}"
            )
        if self.curve.best_weights is not None:
            weights.copy_(self.curve.best_weights)
            self._log(f"keeping the weights of step {self.curve.best_step}")

    def results(self, steps: Sequence[Step], planned: int) -> ValidationResults:
        best = self.curve.best_step
        kept = steps[best - 1] if self._config.select == "best" else steps[-1]
        unbroken = {step.number for step in steps if self._is_on_schedule(step.number, planned)}
        return ValidationResults(
            rows=self.curve.rows,
            chose=self._config.is_chosen_on_validation,
            best_step=best,
            best_loss=round(self.curve.losses[best], 6),
            kept_step=kept.number,
            stopped_early=len(steps) < planned,
            changed_at_resume=self.curve.losses.keys() != unbroken or None,
            # With the link before it, these let anyone work the link out from the adapter.
            extra={"kept_link": kept.link, "kept_training_loss": kept.loss.hex()},
        )

    def _is_on_schedule(self, number: int, last: int) -> bool:
        return number % (self._config.validate_every or last) == 0 or number == last

    @cached_property
    def _counts(self) -> Counter[str]:
        return count_present_labels(self._rows)

    def _log(self, message: str) -> None:
        if self._team.leads:
            with tqdm.external_write_mode():
                logger.info(f"train: {message}")


def write_curve(path: Path, losses: Mapping[int, float]) -> None:
    lines = (f"{step},{loss:.9g}\n" for step, loss in sorted(losses.items()))
    path.write_text("step,validation_loss\n" + "".join(lines))
