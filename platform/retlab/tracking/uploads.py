"""Files on their way to MLflow, on a thread of their own, so that a slow or refused one holds up no metric."""

from __future__ import annotations

import contextlib
import queue
import threading
import uuid
from collections.abc import Callable

from retlab.errors import RetlabError
from retlab.io.storage import Location
from retlab.tracking.store import Refused, Store, Unreachable, Update

SUFFIX = ".upload"
CLOSING_SECONDS = 60.0


class Uploads:
    """What hasn't arrived when the job ends waits in `folder`, and is sent when the command is repeated."""

    def __init__(self, store: Store, folder: Location | None, warn: Callable[[str], None]) -> None:
        self.store, self.folder, self.warn = store, folder, warn
        self._unsent: dict[str, Update] = {}  # by the name of the file in which each would wait
        self._queue: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._upload_all, daemon=True)

    def send(self, update: Update, name: str | None = None) -> None:
        name = name or f"{uuid.uuid4().hex}{SUFFIX}"
        self._unsent[name] = update
        self._queue.put(name)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        with contextlib.suppress(RetlabError):  # a failing store is the job's to report
            for name in self.folder.names() if self.folder else ():
                if self.folder and name.endswith(SUFFIX) and name not in self._unsent:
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
