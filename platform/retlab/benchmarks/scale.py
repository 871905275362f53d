"""How each job's time and memory grow with ten times the data."""

from __future__ import annotations

import tempfile
from pathlib import Path

from retlab.benchmarks.commands import Cost, run_retlab
from retlab.benchmarks.inputs import Setup
from retlab.data.synthetic import cached_synthetic_photographs
from retlab.io import workspace
from retlab.reports.terminal import aligned, say

IMAGE_SIZE = 128
ONE_EPOCH = ("--set=train.epochs=1", "--set=train.use_held_out=true", "--set=train.checkpoint_every=500")


def scale_table(setup: Setup) -> str:
    least, small, large = setup.sizes.scale
    costs = {count: _costs_of_jobs(count) for count in setup.sizes.scale}
    rows = [["Job", "Seconds", "ms an image", "Growth", "Less start-up", "Growth", "Peak GB", "Growth"]]
    for job, start_up in costs[least].items():
        row = [job, ", ".join(f"{costs[count][job].seconds:.0f}" for count in costs)]
        whole = [1000 * costs[count][job].seconds / count for count in (small, large)]
        net = [1000 * (costs[count][job].seconds - start_up.seconds) / (count - least) for count in (small, large)]
        memory = [costs[count][job].peak_bytes / 1e9 for count in (small, large)]
        for at_small, at_large in (whole, net, memory):
            row += [f"{at_small:.2f}, {at_large:.2f}", f"{at_large / at_small:.2f}"]
        rows.append(row)
    return f"Seconds at {least}, {small} and {large} synthetic images; the rest at {small} and {large}\n{aligned(rows)}"


def _costs_of_jobs(count: int) -> dict[str, Cost]:
    say(f"Running each job on {count} synthetic images.")
    photos = cached_synthetic_photographs(workspace.cache_folder(), count, IMAGE_SIZE, held_out=True)
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        data, encoder = ["--data", home / "prepare"], ["--encoder", home / "pretrain"]
        jobs: dict[str, list[object]] = {
            "prepare": [photos],
            "pretrain": ["--recipe", "demo", *data, *ONE_EPOCH],
            "embed": [*encoder, *data],
            "evaluate": [*encoder, *data],  # which finds the features in the cache
        }
        return {job: run_retlab(home, job, *arguments, "--out", home / job) for job, arguments in jobs.items()}
