"""Preparing batches on threads, ahead of the device that uses them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Read = TypeVar("Read")
BATCHES_AHEAD = {"cpu": 1, "cuda": 6, "mps": 2}


def read_ahead(read: Callable[[Any], Read], batches: Iterable[Any], device_type: str) -> Iterator[Read]:
    ahead = BATCHES_AHEAD[device_type]
    return computed_ahead(read, batches, ahead, threads=ahead)


def computed_ahead(
    compute: Callable[[Any], Read], items: Iterable[Any], ahead: int, threads: int
) -> Generator[Read, None, None]:
    """As `map`, but on threads, which keep this many items ahead of the caller."""
    waiting: deque[Future[Read]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            waiting.append(pool.submit(compute, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
