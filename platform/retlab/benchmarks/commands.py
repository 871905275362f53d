"""Running a retlab command as a user does, and watching its time and memory from outside."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from retlab.errors import RetlabError

SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int  # private memory of all its processes together, so without libraries or Ray's object store
    lines: list[tuple[float, str]]  # what it printed, and when

    def seconds_to(self, text: str) -> float:
        return next(seconds for seconds, line in self.lines if text in line)


def run_command(home: Path, *arguments: object) -> Cost:
    """`home` takes its cache and its tracking."""
    own = {"RETLAB_HOME": str(home), "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}
    own["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command, began = [sys.executable, "-m", "retlab", *map(str, arguments)], time.perf_counter()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    peak, ended = 0, threading.Event()

    def watch_memory() -> None:
        nonlocal peak
        while not ended.wait(SAMPLE_SECONDS):
            peak = max(peak, _private_bytes(job))

    with psutil.Popen(command, env=os.environ | own, **output) as job:
        threading.Thread(target=watch_memory, daemon=True).start()
        lines = [(time.perf_counter() - began, line) for line in job.stdout]
    ended.set()
    if job.returncode:
        raise RetlabError("".join([f"`retlab {arguments[0]}` failed:\n", *(line for _, line in lines[-20:])]))
    return Cost(time.perf_counter() - began, peak, lines)


def _private_bytes(job: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (job, *job.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
    return total
