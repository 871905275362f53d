"""The life cycle that all jobs share: the folder, its lease, resuming, tracking and signals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from retlab import tracking
from retlab.cluster.stop_signals import deferred_stop
from retlab.io import migrations
from retlab.io.records import Record, claimed, existing_record
from retlab.io.storage import Location
from retlab.reports.terminal import never_silent, say, warn

Summary = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A folder that this process holds, with its record and the way to MLflow."""

    folder: Location
    record: Record
    tracker: Any  # a `tracking.Tracker`, a stand-in that passes metrics on to one, or None

    @contextlib.contextmanager
    def tracked(
        self, parameters: Mapping[str, Any], tags: Mapping[str, str], name: str | None = None
    ) -> Iterator[tracking.TrackedRun]:
        """The folder's one MLflow run, which a resumed job goes on with."""
        earlier = self.record.details.get("mlflow_run_id")
        with self.tracker.run(name or self.folder.name, parameters, tags, earlier) as run:
            self.record.details["mlflow_run_id"] = run.id
            self.record.write(self.folder)
            yield run


def run_job(
    folder: Location,
    kind: str,
    inputs: Mapping[str, Any],
    work: Callable[[Job], Summary | None],
    *,
    tracker: str | tracking.RunSource | None = None,
    scratch: Sequence[str] = (),
    has_more_to_do: bool = False,
    wait: bool = False,
) -> Summary:
    """Run `work` in `folder`, unless a job with these `inputs` has finished there. Returns its `summary.json`.

    `tracker` may be an experiment's name. `scratch` names what is only needed for resuming. With `wait`, jobs that
    need the same folder take turns, where otherwise the second is refused.
    """
    earlier, summary_file = existing_record(folder, kind, inputs), folder / "summary.json"
    if earlier and earlier.complete and not has_more_to_do:
        if summary_file.is_file():
            say(f"This {kind} has already finished.")
        tracking.send_waiting(folder, warn)
    else:
        tracker = tracking.Tracker(tracker, folder, warn) if isinstance(tracker, str) else tracker
        with never_silent(), deferred_stop(), claimed(folder, kind, inputs, wait) as record:
            if has_more_to_do or not record.complete:  # the job that held the folder may have finished it
                record.complete = False
                if (summary := work(Job(folder, record, tracker))) is not None:
                    summary_file.write_json(summary)
                record.complete = True
                record.write(folder)
                for name in scratch:
                    (folder / name).remove()
    return migrations.upgraded_summary(kind, summary_file.read_json()) if summary_file.is_file() else {}
