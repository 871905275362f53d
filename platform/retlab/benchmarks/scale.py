"""How each job's time and memory grow with ten times the data, and two steps at the paper's size."""

from __future__ import annotations

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from retlab.benchmarks.commands import Cost, run_command
from retlab.data.copies import SIGNATURE_LENGTH, Signatures, copy_pairs
from retlab.data.read_plan import Indices, ReadPlan
from retlab.data.shards import ROWS_PER_GROUP
from retlab.data.synthetic import cached_synthetic_photographs
from retlab.io import workspace
from retlab.reports.terminal import aligned, say

SIZES = (500, 5_000, 50_000)  # the first gives each job's start-up
PAPER_ROWS, PAPER_BATCH, PAPER_WORKERS = 256_000, 768, 8
IMAGE_SIZE, PLANTED_SHARE = 128, 0.01
Found = TypeVar("Found")


@dataclass(frozen=True)
class ScaleResult:
    """Each job's cost at three sizes of dataset."""

    costs: dict[str, dict[int, Cost]]  # by job and number of photographs
    at_paper_size: list[str]

    def __str__(self) -> str:
        least, small, large = next(iter(self.costs.values()))
        rows = [["Job", "Seconds", "ms an image", "Growth", "Less start-up", "Growth", "Peak GB", "Growth"]]
        for job, costs in self.costs.items():
            whole = [1000 * costs[n].seconds / n for n in (small, large)]
            net = [1000 * (costs[n].seconds - costs[least].seconds) / (n - least) for n in (small, large)]
            memory = [costs[n].peak_bytes / 1e9 for n in (small, large)]
            cells = [text for a, b in (whole, net, memory) for text in (f"{a:.2f}, {b:.2f}", f"{b / a:.2f}")]
            rows.append([job, ", ".join(f"{cost.seconds:.0f}" for cost in costs.values()), *cells])
        title = f"Seconds at {least}, {small} and {large} synthetic images; the rest at {small} and {large}"
        return "\n".join([title, aligned(rows), *self.at_paper_size])


def benchmark_scale(sizes: Sequence[int] = SIZES, paper_rows: int = PAPER_ROWS) -> ScaleResult:
    costs: dict[str, dict[int, Cost]] = {}
    for count in sizes:
        say(f"Generating {count} synthetic images, unless they are in the cache.")
        photos = cached_synthetic_photographs(workspace.cache_folder(), count, IMAGE_SIZE, held_out=True)
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch)
            data, encoder = ["--data", home / "prepare"], ["--encoder", home / "pretrain"]
            one_epoch = ["train.epochs=1", "train.use_held_out=true", "train.checkpoint_every=500"]
            jobs: dict[str, list[object]] = {
                "prepare": [photos],
                "pretrain": ["--recipe", "demo", *data, *(f"--set={setting}" for setting in one_epoch)],
                "embed": [*encoder, *data],
                "evaluate": [*encoder, *data],  # which finds the features in the cache
            }
            for job, arguments in jobs.items():
                costs.setdefault(job, {})[count] = cost = run_command(home, job, *arguments, "--out", home / job)
                say(f"  {job}: {cost.seconds:.0f} s, {cost.peak_bytes / 1e9:.2f} GB")
    return ScaleResult(costs, [search_for_copies(paper_rows), plan_an_epoch(paper_rows)])


def planted_copies(rows: int) -> tuple[Signatures, Indices]:
    """Random signatures, and the pairs among them that are copies."""
    random, planted = np.random.default_rng(0), round(PLANTED_SHARE * rows)
    signatures = random.integers(-100, 101, (rows, 2, SIGNATURE_LENGTH), np.int8)
    pairs = np.sort(random.permutation(rows)[: 2 * planted].reshape(-1, 2))
    signatures[pairs[:, 1]] = signatures[pairs[:, 0]] + random.integers(-8, 9, (planted, 2, SIGNATURE_LENGTH), np.int8)
    return signatures, pairs


def search_for_copies(rows: int) -> str:
    signatures, pairs = planted_copies(rows)
    found, cost = _measured(lambda: copy_pairs(signatures))
    true = len(found & set(map(tuple, pairs.tolist())))
    return f"Copies among {rows} random signatures: {true} of {len(pairs)} found, {len(found) - true} false, {cost}"


def plan_an_epoch(rows: int) -> str:
    plan = ReadPlan(np.arange(rows) // ROWS_PER_GROUP, 0, PAPER_BATCH)
    positions = np.arange(plan.steps_per_epoch * PAPER_BATCH // PAPER_WORKERS)
    shares, cost = _measured(lambda: [plan.share(positions, rank, PAPER_WORKERS)[1] for rank in range(PAPER_WORKERS)])
    once = int((np.bincount(np.concatenate(shares), minlength=rows) == 1).sum())
    return f"An epoch's read plan for {PAPER_WORKERS} workers: {once} of {rows} rows read once, {cost}"


def _measured(work: Callable[[], Found]) -> tuple[Found, str]:
    tracemalloc.start()
    began = time.perf_counter()
    found = work()
    seconds, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found, f"in {seconds:.2f} s and {peak / 1e6:.0f} MB"
