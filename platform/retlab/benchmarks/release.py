"""Today's commands beside the first release's, whose code comes from git."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from retlab.benchmarks.commands import OWN_SOURCE, run_command, run_python
from retlab.benchmarks.rows import Speedup, in_turns
from retlab.benchmarks.scale import PAPER_ROWS, planted_copies
from retlab.commands.embed import embed
from retlab.data.dataset import Dataset
from retlab.data.synthetic import cached_synthetic_photographs
from retlab.errors import UserError
from retlab.io import workspace

RELEASE = "f53be84"
SMALL_JOB, SMALL_SIDE = 150, 128
FIND_COPIES = """
import json, sys, time, numpy
from retlab.data.copies import copy_pairs
signatures, began = numpy.load(sys.argv[1]), time.perf_counter()
print(json.dumps([sorted(copy_pairs(signatures)), time.perf_counter() - began]))
"""


class Sides:
    """The two versions, each with a home of its own."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.released, self._runs = scratch, scratch / "platform", itertools.count()

    def row(self, title: str, *arguments: object, rounds: int = 2) -> Speedup:
        def run(side: str, source: Path) -> None:
            out = self.scratch / f"out-{next(self._runs)}"
            run_command(self.scratch / side, *arguments, "--out", out, source=source)

        works = (functools.partial(run, "today", OWN_SOURCE), functools.partial(run, "release", self.released))
        ours, theirs = in_turns(*works, rounds=rounds)
        return Speedup(title, RELEASE, 1 / ours, 1 / theirs, "runs", 3, [f"{ours:.1f} s against {theirs:.1f} s"])


@contextlib.contextmanager
def both_sides() -> Iterator[Sides]:
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(["git", "archive", RELEASE, "platform"], cwd=OWN_SOURCE.parent, capture_output=True)
        if archive.returncode:
            raise UserError(f"This benchmark runs the commit {RELEASE}, so it needs a full git clone of retlab.")
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        for side in ("today", "release"):
            Path(scratch, side).mkdir()
        yield Sides(Path(scratch))


def small_job_rows() -> str:
    """On small images and with the `demo` model, so that nearly all of the time is overhead."""
    photos = cached_synthetic_photographs(workspace.cache_folder(), SMALL_JOB, SMALL_SIDE, held_out=True)
    with both_sides() as sides:
        data, run, results = (sides.scratch / name for name in ("data", "run", "results"))
        make = functools.partial(run_command, sides.scratch / "release", source=sides.released)
        make("prepare", photos, "--out", data)
        make("pretrain", "--recipe=demo", "--data", data, "--set=train.steps=1", "--out", run)
        make("evaluate", "--encoder", run, "--data", data, "--out", results)
        model, photograph = min((results / "models").iterdir()), min(Path(photos.uri).rglob("*.[jp][pn]g"))
        rows = [
            sides.row(f"prepare, {SMALL_JOB} photographs", "prepare", photos),
            sides.row("predict, one photograph", "predict", model, photograph),
            sides.row(f"evaluate, {SMALL_JOB} photographs", "evaluate", "--encoder", run, "--data", data),
        ]
    return "\n".join(map(str, rows))


def evaluate_row(dataset: Dataset) -> Speedup:
    """The probe and few-shot on each binary task. Both sides find the features in your cache."""
    tasks = [f"--task={name}" for name, task in dataset.tasks.items() if task.kind == "binary"]
    with both_sides() as sides:
        embed("dinov2-small", dataset.folder, sides.scratch / "features.parquet")
        for side in ("today", "release"):
            (sides.scratch / side / "cache").symlink_to(workspace.cache_folder().uri)
        title = f"evaluate, {len(dataset.manifest)} photographs and {len(tasks)} tasks, with cached features"
        arguments = ["--encoder=dinov2-small", f"--data={dataset.folder}", "--protocol=probe", "--protocol=few-shot"]
        return sides.row(title, "evaluate", *arguments, *tasks, rounds=1)


def copies_row(rows: int = PAPER_ROWS) -> Speedup:
    with both_sides() as sides:

        def search(count: int, source: Path) -> tuple[list[list[int]], float]:
            np.save(file := sides.scratch / "signatures.npy", planted_copies(count)[0])
            pairs, seconds = json.loads(run_python(sides.scratch, "-c", FIND_COPIES, file, source=source).lines[-1][1])
            return pairs, seconds

        half = search(rows // 2, OWN_SOURCE)[1]
        (found, ours), (expected, theirs) = search(rows, OWN_SOURCE), search(rows, sides.released)
    notes = [
        f"{ours:.1f} s against {theirs:.0f} s, and {ours / half:.2f} times as long as for half the rows",
        f"{len(found)} copies, {'the same as' if found == expected else 'NOT THE SAME AS'} its {len(expected)}",
    ]
    return Speedup(f"The search for copies, {rows} rows", RELEASE, rows / ours, rows / theirs, "rows", 10, notes)
