"""One trial's event file, for TensorBoard's HParams and scalar views."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX import FileWriter, summary

from retlab.io.storage import Location
from retlab.search.journal import is_number, shown

FLUSH_SECONDS, UPLOAD_SECONDS = 5, 60


class TrialBoard:
    """One trial's curves and settings, as TensorBoard events."""

    def __init__(self, folder: Location, parameters: Mapping[str, Any], metric: str) -> None:
        self.folder = folder
        self._scratch = None if folder.is_local else tempfile.TemporaryDirectory()  # an object can't be appended to
        self._writer = FileWriter(self._scratch.name if self._scratch else folder.uri, flush_secs=FLUSH_SECONDS)
        self._uploaded = time.monotonic()
        columns = {key: value if is_number(value) else shown(value) for key, value in parameters.items()}
        experiment, start, self._success = summary.hparams(columns, {metric: 0})
        self._writer.add_summary(experiment)
        self._writer.add_summary(start)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_summary(summary.scalar(name, value), step)
        if time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self._upload()

    def close(self, succeeded: bool = False) -> None:
        if succeeded:
            self._writer.add_summary(self._success)
        self._writer.close()
        self._upload()
        if self._scratch:
            self._scratch.cleanup()

    def _upload(self) -> None:
        for file in Path(self._scratch.name).iterdir() if self._scratch else ():
            (self.folder / file.name).write_bytes(file.read_bytes())
        self._uploaded = time.monotonic()
