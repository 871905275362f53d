"""The account of a run's steps: their speed, those that were skipped, and signs of collapse.

Every worker keeps one, from the same global metrics, so all reach the same decisions at the same step.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

from retlab.errors import RetlabError
from retlab.pretraining.events import Caution, Event, Progress, Stepped
from retlab.pretraining.model import SPREAD
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.trainer import STOP_VOTES

WARM_UP_STEPS = 3  # left out of the throughput
RECENT_STEPS = 500  # whose metrics a checkpoint keeps, since a killed driver may not have sent them
COLLAPSED_SPREAD, COLLAPSED_STEPS = 0.01, 5
SKIPS_SHOWN = 3


class StepMonitor:
    """Times and reports each step, and ends a run that has diverged."""

    def __init__(self, schedule: Schedule, progress: Progress, scaled: bool, report: Callable[[Event], None]) -> None:
        """With `scaled` losses, as in float16, a gradient that overflows is routine."""
        self.schedule, self.progress, self.report = schedule, progress, report
        self.bad_streak = 0
        self.stopping = False
        self._must_be_finite = ("loss/",) if scaled else ("loss/", "optimizer/gradient_norm")
        self._first_timed = min(progress.steps + WARM_UP_STEPS, schedule.steps - 1)
        self._first_fault = ""
        self._collapsed_streak = 0
        self._clock = time.perf_counter()

    def record(self, found: Mapping[str, float], waited: float) -> None:
        """The next step's metrics, and the seconds that it waited for data."""
        metrics, progress = dict(found), self.progress
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        if progress.steps >= self._first_timed:
            progress.timed_steps += 1
            progress.timed_seconds += seconds
            progress.data_wait_seconds += waited
        progress.steps += 1
        self.stopping |= metrics.pop(STOP_VOTES) > 0
        self._check_finite(metrics)
        self._check_spread(metrics[SPREAD])

        if progress.skipped_steps:
            metrics["optimizer/skipped_steps"] = progress.skipped_steps
        metrics["speed/images_per_second"] = self.schedule.settings.train.batch_size / seconds
        metrics["speed/data_wait_seconds"] = waited
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        progress.recent_metrics = [*progress.recent_metrics, metrics][-RECENT_STEPS:]
        self.report(Stepped(progress.steps, metrics))

    def leave_out(self, seconds: float) -> None:
        """Keep some time, such as a probe's, out of the next step's."""
        self._clock += seconds

    def _check_finite(self, metrics: dict[str, float]) -> None:
        progress, last = self.progress, self.schedule.steps
        faults = [f"{name} is {value}" for name, value in metrics.items() if not math.isfinite(value)]
        progress.skipped_steps += bool(faults)
        serious = [fault for fault in faults if fault.startswith(self._must_be_finite)]
        if not serious:
            self.bad_streak = 0
            return
        self.bad_streak += 1
        if self.bad_streak == 1:
            self._first_fault = f"step {progress.steps}: {serious[0]}"
            if progress.skipped_steps <= SKIPS_SHOWN:
                self.report(Caution(f"Skipped {self._first_fault}."))
        # A run that ends within a streak hasn't shown that it recovers.
        limit = self.schedule.settings.train.max_bad_steps if progress.steps < last else min(2, last)
        if self.bad_streak >= limit:
            raise RetlabError(
                f"Training diverged at {self._first_fault}, and {self.bad_streak} steps in a row weren't finite. "
                "The checkpoints from before are kept. Try a lower optimizer.lr, or loss.bound=infonce."
            )

    def _check_spread(self, spread: float) -> None:
        several = self.schedule.settings.train.batch_size > self.schedule.settings.train.accumulation
        self._collapsed_streak = self._collapsed_streak + 1 if several and spread < COLLAPSED_SPREAD else 0
        if self._collapsed_streak == COLLAPSED_STEPS and self.progress.collapsed_at is None:
            self.progress.collapsed_at = self.progress.steps
            self.report(
                Caution(
                    f"The features have collapsed: at step {self.progress.steps}, all photographs give nearly the "
                    f"same ({SPREAD} is {spread:.2g}). Try a lower optimizer.lr."
                )
            )
