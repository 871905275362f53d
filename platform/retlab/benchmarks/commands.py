"""Running a command in a process of its own, as a user does, and measuring its time and memory from outside."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from retlab.errors import RetlabError

SAMPLE_SECONDS = 0.5
SOURCE_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Cost:
    """The time and memory that one command took."""

    seconds: float
    peak_bytes: int  # private memory of all its processes together, so without libraries or Ray's object store


def run_retlab(home: Path, *arguments: object) -> Cost:
    return run_process(home, sys.executable, "-m", "retlab", *arguments)


def run_process(home: Path, *command: object) -> Cost:
    """`home` takes its cache, its tracking and its output."""
    environment = os.environ | {
        "RETLAB_HOME": str(home),
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SOURCE_ROOT), os.environ.get("PYTHONPATH")])),
    }
    log, peak_bytes, began = home / "output.log", 0, time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):  # a process may end while it is read
                peak_bytes = max(peak_bytes, _private_bytes(psutil.Process(process.pid)))
                process.wait(SAMPLE_SECONDS)
    if process.returncode:
        raise RetlabError(f"A timed command failed:\n{log.read_text(errors='replace')[-2000:]}")
    return Cost(time.perf_counter() - began, peak_bytes)


def _private_bytes(root: psutil.Process) -> int:
    memories = [process.as_dict(["memory_info"])["memory_info"] for process in (root, *root.children(recursive=True))]
    return sum(memory.rss - getattr(memory, "shared", 0) for memory in memories if memory)
