"""A hash chain over the steps, made beside the training so that the device never waits for it."""

import math
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from attrs import frozen
from blake3 import blake3
from torch import Tensor

from harness.errors import HarnessError
from harness.identity.weights import tensor_bytes


@frozen
class Step:
    number: int
    loss: float
    lr: float
    link: str
    """BLAKE3 of the last link, this loss, and every trained tensor after this step."""


class Chain:
    def __init__(self, weights: Tensor, earlier: Iterable[Step] = ()) -> None:
        self.steps = list(earlier)
        """It may lack the last step added, until `settle`."""
        self._weights = weights
        self._copy = torch.empty(len(weights) + 1, pin_memory=weights.is_cuda)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[Step] | None = None

    def add(self, loss: Tensor, lr: float) -> None:
        self.settle()
        self._copy[:-1].copy_(self._weights, non_blocking=True)
        self._copy[-1].copy_(loss, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if self._weights.is_cuda else None
        self._pending = self._thread.submit(self._link, lr, copied)

    def settle(self) -> list[Step]:
        """Wait for the last step's link. Raises if that step's loss was not finite."""
        pending, self._pending = self._pending, None
        if pending:
            self.steps.append(pending.result())
        return self.steps

    def _link(self, lr: float, copied: torch.cuda.Event | None) -> Step:
        if copied:
            copied.synchronize()
        number, loss = len(self.steps) + 1, float(self._copy[-1])
        if not math.isfinite(loss):
            raise HarnessError(f"at step {number} the loss or a gradient is not finite")
        link = blake3(f"{self.steps[-1].link if self.steps else ''} {loss.hex()}".encode())
        link.update(tensor_bytes(self._copy[:-1]))
        return Step(number, loss, lr, link.hexdigest())


def step_line(step: Step) -> str:
    return f"{step.number},{step.loss:.6g},{step.lr:.6g},{step.link}"


def write_steps(path: Path, steps: Iterable[Step]) -> None:
    path.write_text("step,loss,lr,link\n" + "".join(f"{step_line(step)}\n" for step in steps))
