"""One job at a time in a folder, on a disk or on S3.

A job writes a file of its own there, and goes ahead if it then finds no other. It keeps rewriting that file, so one
that stops changing is a dead job's. No clock is compared between machines.
"""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import random
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from retlab.errors import RetlabError, StorageError, UserError
from retlab.io.storage import Location

LEASE_PREFIX = ".lease-"
RENEW_SECONDS, DEAD_AFTER_SECONDS, WATCH_SECONDS = 2.0, 30.0, 0.25


@contextlib.contextmanager
def sole_writer(folder: Location, wait: bool = False) -> Iterator[None]:
    """If another job is at work in the folder, this is refused, or waits for it to end."""
    lease = _take(folder, wait)
    released, lost = threading.Event(), threading.Event()
    renewer = threading.Thread(target=_renew, args=(lease, released, lost), daemon=True)
    renewer.start()
    try:
        yield
    except KeyboardInterrupt:
        if lost.is_set():
            raise RetlabError(f"Stopped, because {folder} was deleted, or another job has taken it over.") from None
        raise
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(StorageError):  # then it will be found dead
            lease.remove()


def _take(folder: Location, wait: bool) -> Location:
    while True:
        lease = folder / f"{LEASE_PREFIX}{uuid.uuid4().hex}"
        _write(lease, 0)
        others = [folder / name for name in folder.names() if name.startswith(LEASE_PREFIX) and name != lease.name]
        if not others:
            return lease
        lease.remove()
        for other in others:
            while holder := _living_holder(other):
                if not wait:
                    raise UserError(
                        f"Another job is writing {folder} (process {holder['process']} on {holder['host']}). "
                        "Let it finish, stop it, or choose another --out."
                    )
            other.remove()
        time.sleep(random.random() * WATCH_SECONDS)  # two that came together have both stepped back


def _living_holder(lease: Location) -> dict[str, Any] | None:
    first = _read(lease)
    if first is None or (first["processes"] == _process_table() and not _is_running(first["process"])):
        return None
    deadline = time.monotonic() + DEAD_AFTER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(WATCH_SECONDS)
        if (now := _read(lease)) != first:
            return now
    return None


def _renew(lease: Location, released: threading.Event, lost: threading.Event) -> None:
    for count in itertools.count(1):
        if released.wait(RENEW_SECONDS):
            return
        with contextlib.suppress(RetlabError):  # the job's own reads and writes will report a failing store
            if lease.is_file():
                _write(lease, count)
            elif not released.is_set():  # this process was paused, or cut off, for so long that it seemed dead
                lost.set()
                # A shell's background job ignores SIGINT.
                _thread.interrupt_main(signal.SIGINT if callable(signal.getsignal(signal.SIGINT)) else signal.SIGTERM)
                return


def _write(lease: Location, count: int) -> None:
    holder = {"host": socket.gethostname(), "process": os.getpid(), "processes": _process_table()}
    lease.write_json(holder | {"renewals": count})


def _read(lease: Location) -> dict[str, Any] | None:
    try:
        return dict(lease.read_json())
    except StorageError:
        raise
    except RetlabError:  # it has been released
        return None


def _process_table() -> str:
    """Equal for processes that can see each other. Containers may share a host name and still not."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {namespace}"


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)  # sends nothing
    except ProcessLookupError:
        return False
    except PermissionError:
        pass  # another user's
    return True
