"""What the training workers report, passed on to the terminal, MLflow and the run's folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from retlab import tracking
from retlab.config.settings import PretrainSettings
from retlab.io.storage import Location
from retlab.pretraining.events import Caution, Embedded, Event, Finished, Preview, Progress, Started, Stepped
from retlab.reports.terminal import Advance, say, warn
from retlab.workflows.jobs import Summary

if TYPE_CHECKING:
    from retlab.workflows.validation import Validation

WATCHED_STEPS, STARVING = 100, 0.2  # GPUs starve if they wait for data this share of their first steps' time


@dataclass
class TrainingLog:
    """Takes each event of a run, on the driver, and fills in the run's `summary` from them."""

    folder: Location
    settings: PretrainSettings
    summary: Summary
    validation: Validation | None
    tracked: tracking.RunLog
    advance: Advance
    waiting_shares: list[float] = field(default_factory=list)

    def __call__(self, event: Event) -> None:
        match event:
            case Started(progress, precision):
                self._started(progress, precision)
            case Caution(message):
                warn(message)
            case Stepped(step, metrics):
                self._stepped(step, metrics)
            case Preview():
                self._draw(event)
            case Embedded():
                self._probe(event)
            case Finished(progress, precision):
                self._finished(progress, precision)

    def _started(self, progress: Progress, precision: str) -> None:
        verb = f"Resuming after step {progress.steps}" if progress.steps else "Starting"
        say(f"{verb}: training on {self.summary['trained_on']}, in {precision}.")
        first_recent_step = progress.steps - len(progress.recent_metrics) + 1
        for step, metrics in enumerate(progress.recent_metrics, first_recent_step):  # which MLflow may have missed
            self._record(step, metrics)
        self.advance(progress.steps, "")

    def _stepped(self, step: int, metrics: dict[str, float]) -> None:
        self._record(step, metrics)
        shown = "reconstruction" if self.settings.loss.reconstruction_weight else "total"
        note = f"{shown} {metrics.get(f'loss/{shown}', np.nan):.3f}"
        note += f"  MI {metrics['mi/hmi']:.2f}" if "mi/hmi" in metrics else ""
        self.advance(step, f"{note}  {metrics['speed/images_per_second']:.1f} images/s")
        self._watch_for_starving(metrics)

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self.tracked.log_metrics(metrics, step)
        self.summary["last_metrics"] = metrics

    def _watch_for_starving(self, metrics: dict[str, float]) -> None:
        step_seconds = self.settings.train.batch_size / metrics["speed/images_per_second"]
        self.waiting_shares.append(metrics["speed/data_wait_seconds"] / step_seconds)
        if len(self.waiting_shares) != WATCHED_STEPS or self.summary["device"] == "cpu":
            return
        if (share := np.mean(self.waiting_shares)) > STARVING:
            warn(
                f"The GPUs wait for data {share:.0%} of the time. Add CPUs to the cluster, or stop "
                "this and repeat it with --set train.views_on_device=true."
            )

    def _draw(self, preview: Preview) -> None:
        from retlab.reports.preview import preview_png  # imports matplotlib

        picture = preview_png(preview, self.summary["synthetic"])
        (self.folder / "preview.png").write_bytes(picture)
        if tracking.takes_pictures(self.settings.tracking.pictures, self.summary["synthetic"]):
            self.tracked.log_file(f"pictures/step-{preview.step:09d}.png", picture)

    def _probe(self, embedded: Embedded) -> None:
        assert self.validation
        metrics = self.validation.probe(embedded.features, embedded.weights)
        blend = embedded.blend
        prefix, note = ("", "") if blend is None else (f"blend_{blend:g}/", f", blend {blend:g}")
        self.tracked.log_metrics({prefix + name: value for name, value in metrics.items()}, embedded.step)
        if (auroc := metrics.get(self.validation.headline)) is not None:
            say(f"Step {embedded.step}{note}: validation AUROC {auroc:.3f}")

    def _finished(self, progress: Progress, precision: str) -> None:
        images = progress.timed_steps * self.settings.train.batch_size
        self.summary |= {
            "images_per_second": images / progress.timed_seconds,
            "data_wait_share": progress.data_wait_seconds / progress.timed_seconds,
            "precision": precision,
            "skipped_steps": progress.skipped_steps,
            "collapsed_at": progress.collapsed_at,
        }
