"""Holding back Ctrl-C and SIGTERM until training has saved a checkpoint, and waiting so that they are heard."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

ECHO_SECONDS = 1.0  # `timeout` and `make` pass on a signal that the job has had already
POLL_SECONDS = 0.25


@dataclass
class StopRequest:
    """A Ctrl-C or SIGTERM that has yet to take effect."""

    can_wait: bool = False  # something is running that will save and end
    signal_number: int | None = None
    asked_at: float = 0

    @property
    def asked(self) -> bool:
        return self.signal_number is not None


@contextlib.contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """While `can_wait` is set, a first signal takes effect when the block ends. Any other does at once."""
    request = StopRequest()
    on_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    earlier = {number: handler for number, handler in earlier.items() if handler not in (None, signal.SIG_IGN)}

    def pass_on(number: int) -> None:
        if callable(handler := earlier[signal.Signals(number)]):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def on_signal(number: int, _: object) -> None:
        if request.can_wait and not request.asked:
            request.signal_number, request.asked_at = number, time.monotonic()
        elif not request.asked or time.monotonic() - request.asked_at > ECHO_SECONDS:
            pass_on(number)

    for number in earlier:
        signal.signal(number, on_signal)
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if request.signal_number is not None:
        pass_on(request.signal_number)


def in_background(function: Callable[[], object]) -> Future[Any]:
    """On a daemon thread. The caller waits for it `POLL_SECONDS` at a time, and can answer signals in between."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
