"""Work that the main thread waits for in short turns, so that it can answer signals."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

POLL_SECONDS = 0.25


def in_background(function: Callable[[], object]) -> Future[Any]:
    """On a daemon thread, which Ctrl-C needn't wait for."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
