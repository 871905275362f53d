"""A row of the speed table, and the tools that measure one."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cv2
import torch
from threadpoolctl import threadpool_limits


@dataclass(frozen=True)
class Speedup:
    """A row of the speed table: retlab's rate beside its baseline's."""

    work: str
    baseline: str
    ours_per_second: float
    baseline_per_second: float
    unit: str
    difference: float | None = None  # of the two sides' results, where they compute the same numbers
    notes: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return self.ours_per_second / self.baseline_per_second

    def __str__(self) -> str:
        speeds = f"{self.ours_per_second:.4g} {self.unit}/s, against {self.baseline_per_second:.4g} for {self.baseline}"
        agreement = "" if self.difference is None else f", and the results differ by {self.difference:.1e}"
        return "\n  ".join([self.work, speeds, f"ratio: {self.ratio:.2f}{agreement}", *self.notes])


def relative_difference(ours: Any, baseline: Any) -> float:
    """The norm of the difference between two numbers or arrays, as a share of the baseline's norm."""
    ours, baseline = torch.as_tensor(ours, dtype=torch.float64), torch.as_tensor(baseline, dtype=torch.float64)
    return float((ours - baseline).norm() / baseline.norm())


def seconds_of(work: Callable[[], object]) -> float:
    """With what it leaves queued on a GPU."""
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def in_turns(*works: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each work's median seconds, after a round of warm-up. They alternate, so that a drift in speed cancels."""
    timed = [[seconds_of(work) for work in works] for _ in range(1 + rounds)][1:]
    return [statistics.median(seconds) for seconds in zip(*timed, strict=True)]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """For torch, OpenCV and NumPy alike."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(cv2.setNumThreads, cv2.getNumThreads())
        undo.enter_context(threadpool_limits(count))
        torch.set_num_threads(count)
        cv2.setNumThreads(count)
        yield
