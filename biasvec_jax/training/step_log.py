"""Reports the results of each training step to the loss curve, the progress bar and the user's callback."""

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from biasvec_jax.errors import Diverged
from biasvec_jax.runtime import progress
from biasvec_jax.training.step import Measured


class Step(NamedTuple):
    """The measurements of one training step, as passed to the `on_step` callback.

    Attributes:
        step: the step's number, counted from 1.
        loss: the mean loss before the update, or None if the batch had no target.
        learning_rate: the step's learning rate. With your own optimiser this is None, unless the optimiser is wrapped
            in `optax.inject_hyperparams`.
        gradient_norm: the global norm of the gradient, before any clipping.
    """

    step: int
    loss: float | None
    learning_rate: float | None
    gradient_norm: float


OnStep = Callable[[Step], object]


class StepLog:
    """Reads the steps' measurements a few dispatches late, so that the device never waits for the host.

    Args:
        losses: an entry for each step of the run, filled in up to `start`. NaN marks a batch with no target.
        start: the number of steps that have already been taken.
        ahead: the number of dispatches whose measurements may remain unread.
        on_step: a callback that is called for each step, in order, when its measurements are read.
    """

    def __init__(self, losses: np.ndarray, start: int, ahead: int, on_step: OnStep | None) -> None:
        self._losses, self._taken, self._ahead, self._on_step = losses, start, ahead, on_step
        self._unread: collections.deque[tuple[Measured, list[int]]] = collections.deque()
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)  # Times and tokens.
        self._bar = progress.bar("Training", len(losses), initial=start, unit="step")

    def add(self, measured: Measured, tokens: list[int]) -> None:
        """Queues the measurements of one dispatch. `tokens` has the number of tokens in each of its steps."""
        self._unread.append((measured, tokens))
        while len(self._unread) > self._ahead:
            self._read(*self._unread.popleft())

    def catch_up(self) -> np.ndarray:
        """Waits for every step that has been dispatched, and returns the losses."""
        while self._unread:
            self._read(*self._unread.popleft())
        return self._losses

    def close(self) -> None:
        self._bar.close()

    def _read(self, measured: Measured, tokens: list[int]) -> None:
        losses, rates, norms = (column.tolist() for column in jax.device_get(measured))
        # Any entries beyond the length of `tokens` are padding steps.
        for loss, rate, norm, count in zip(losses, rates, norms, tokens, strict=False):
            if not (math.isfinite(loss) and math.isfinite(norm)):
                raise Diverged(
                    f"The loss or its gradient is not finite at step {self._taken + 1}. Lower the learning rate."
                )
            self._losses[self._taken] = loss if count else np.nan
            self._taken += 1
            if self._on_step:
                self._on_step(Step(self._taken, loss if count else None, None if math.isnan(rate) else rate, norm))

        self._recent.append((time.monotonic(), sum(tokens)))
        times, counts = zip(*self._recent, strict=True)
        speed = sum(counts[1:]) / max(times[-1] - times[0], 1e-9)
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self._bar.update(len(tokens))
