"""Updates on their way to MLflow, in order. While it is down they wait in the job's folder, so they outlast the job."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable

from retlab.errors import RetlabError
from retlab.io.leases import sole_writer
from retlab.io.storage import Location
from retlab.tracking.location import shown_uri, sqlite_file
from retlab.tracking.sqlite_store import back_up_store
from retlab.tracking.store import Refused, Store, Unreachable, Update

Warn = Callable[[str], None]
OUTBOX = "mlflow-outbox"
RETRY_SECONDS, BACKUP_SECONDS = 5.0, 300
PAUSE_PER_SECOND_LOST = 10  # so a server that hangs takes at most a tenth of the driver's time
UPLOAD_SUFFIX = ".upload"
CLOSING_SECONDS = 60.0


class Outbox:
    """One job's updates, which reach MLflow in order and each once."""

    def __init__(self, store: Store, job_folder: Location | None, warn: Warn) -> None:
        self.store, self.warn = store, warn
        self.folder = job_folder and job_folder / OUTBOX
        self.is_down = False
        self._unsaved: deque[Update] = deque()  # these follow those in files
        self._retry_at = 0.0
        self._has_refused = False
        self._uploads, self._backed_up_at = Uploads(store, self.folder, warn), time.monotonic()

    def send(self, update: Update, new: bool = False) -> None:
        self._unsaved.append(update)
        if time.monotonic() >= self._retry_at:
            self._deliver(new and not self.is_down and not self._files)
        self._save()
        if time.monotonic() - self._backed_up_at > BACKUP_SECONDS:
            self._back_up()

    def close(self) -> None:
        if self._files or self._unsaved:
            self._deliver()
        self._uploads.close()
        self._back_up()
        with contextlib.suppress(RetlabError):
            if self.folder and not self.folder.names():
                self.folder.remove()
        if self._files:
            self.warn(f"MLflow is still down. Once it is back, the same command sends what waits in {self.folder}.")
        if self._unsaved:
            self.warn(f"MLflow is still down, and {len(self._unsaved)} updates for it couldn't be saved.")

    @functools.cached_property
    def _files(self) -> deque[Location]:
        """Read at the first use, when the job holds its folder."""
        folder = self.folder
        return deque(folder / name for name in folder.names() if name.endswith(".json")) if folder else deque()

    def _deliver(self, new: bool = False) -> None:
        asked = time.monotonic()
        try:
            while self._files:
                for update in self._files[0].read_json():
                    asked = time.monotonic()
                    self._apply(update, False)
                self._files.popleft().remove()
            while self._unsaved:
                asked = time.monotonic()
                self._apply(self._unsaved[0], new)
                self._unsaved.popleft()
            self.is_down, self._retry_at = False, 0
        except (Unreachable, RetlabError) as error:
            if not self.is_down and isinstance(error, Unreachable):
                self.warn(f"MLflow at {shown_uri()} is down ({error}). The job goes on, and its metrics will follow.")
            now = time.monotonic()
            self.is_down, self._retry_at = True, now + max(RETRY_SECONDS, PAUSE_PER_SECOND_LOST * (now - asked))

    def _apply(self, update: Update, new: bool) -> None:
        if update["do"] == "file":  # its run has arrived by now
            return self._uploads.send(update)
        try:
            self.store.apply(update, new)
        except Refused as error:
            if not self._has_refused:
                self.warn(f"MLflow refused an update ({error}). The job goes on without those that it refuses.")
            self._has_refused = True

    def _back_up(self) -> None:
        self._backed_up_at = time.monotonic()
        try:
            if database := sqlite_file():
                back_up_store(database)
        except RetlabError as error:
            self.warn(f"MLflow's store has no new copy in RETLAB_HOME, so keep this machine for now. {error}")

    def _save(self) -> None:
        if self._unsaved and self.folder:
            number = int(self._files[-1].name.removesuffix(".json")) + 1 if self._files else 0
            file = self.folder / f"{number:09d}.json"
            with contextlib.suppress(RetlabError):  # they stay in memory
                file.write_json(list(self._unsaved), indent=None)
                self._files.append(file)
                self._unsaved.clear()


def send_waiting(job_folder: Location, warn: Warn) -> None:
    """What a finished job couldn't send."""
    if (job_folder / OUTBOX).names():
        with sole_writer(job_folder):
            Outbox(Store(), job_folder, warn).close()


class Uploads:
    """Sends files on a thread of its own, so that a slow or refused one holds up no metric.

    What hasn't arrived when the job ends waits in `folder`, and is sent when the command is repeated.
    """

    def __init__(self, store: Store, folder: Location | None, warn: Warn) -> None:
        self.store, self.folder, self.warn = store, folder, warn
        self._unsent: dict[str, Update] = {}  # by the name of the file in which each would wait
        self._queue: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._upload_all, daemon=True)

    def send(self, update: Update, name: str | None = None) -> None:
        name = name or f"{uuid.uuid4().hex}{UPLOAD_SUFFIX}"
        self._unsent[name] = update
        self._queue.put(name)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        with contextlib.suppress(RetlabError):  # a failing store is the job's to report
            for name in self.folder.names() if self.folder else ():
                if self.folder and name.endswith(UPLOAD_SUFFIX) and name not in self._unsent:
                    self.send((self.folder / name).read_json(), name)
        if self._unsent:
            self._queue.put(all_tried := threading.Event())
            all_tried.wait(CLOSING_SECONDS)
        if unsent := dict(self._unsent):
            for name, update in unsent.items():
                with contextlib.suppress(RetlabError):  # the job's folder has the file itself
                    if self.folder:
                        (self.folder / name).write_json(update, indent=None)
            paths = ", ".join(sorted({update["path"] for update in unsent.values()})[:4])
            self.warn(f"MLflow didn't take {len(unsent)} files ({paths}). The same command offers them again.")

    def _upload_all(self) -> None:
        while True:
            if isinstance(name := self._queue.get(), threading.Event):
                name.set()
                continue
            with contextlib.suppress(Unreachable, RetlabError):
                try:
                    self.store.apply(self._unsent[name])
                except Refused as error:
                    self.warn(f"MLflow refused {self._unsent[name]['path']} ({error}).")
                if self.folder:
                    (self.folder / name).remove()
                del self._unsent[name]
