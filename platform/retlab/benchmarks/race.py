"""The gain after equal times: the default recipe's plain ViT, beside lightly-train's distillation.

The two run at once, each on half of the cores. Each makes a short run, whose speed gives the length of its full one.
lightly-train is no dependency of retlab's. It runs in an environment of its own, with its usage reporting off.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from retlab.benchmarks.commands import run_process, run_retlab
from retlab.benchmarks.inputs import Setup
from retlab.benchmarks.judge import Judge
from retlab.cluster.local_ray import environment
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import load_encoder
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.reports.formats import with_interval
from retlab.reports.terminal import aligned

START, TEACHER, BATCH = "dinov2-small", "dinov2-base", 16
MINUTES, LEARNT_FROM, SCORED = 30, 1024, 1200
TIMED_STEPS = 4  # from which lightly-train's speed is known
QUIET = {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "LIGHTLY_TRAIN_POSTHOG_KEY": "", "NO_ALBUMENTATIONS_UPDATE": "1"}
DISTIL = """
import sys, time, lightly_train, timm, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
home, run, batch = sys.argv[1:]
student, teacher = (timm.create_model(f"local-dir:{home}/{name}", pretrained=True) for name in ("start", "teacher"))
ends = []
register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter()))
lightly_train.pretrain(
    out=f"{run}/out", data=f"{run}/photos", model=student, method="distillation", method_args={"teacher": teacher},
    epochs=1, batch_size=int(batch), num_workers=1, loggers={"tensorboard": None}, callbacks={"model_checkpoint": None},
)
step_seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
torch.save({"weights": student.state_dict(), "step_seconds": step_seconds}, f"{run}/student.pt")
"""


@dataclass(frozen=True)
class Run:
    """One whole command of one side."""

    side: str
    steps: int
    seconds: float
    step_seconds: float
    encoder: Encoder

    @property
    def steps_that_fill_the_race(self) -> int:
        spare_seconds = 60 * MINUTES - self.seconds
        return self.steps + max(1, int(spare_seconds / self.step_seconds))


def race_lightly_train(setup: Setup) -> str:
    if not (python := shutil.which(os.environ.get("RETLAB_LIGHTLY_PYTHON", ""))):
        raise UserError("Set RETLAB_LIGHTLY_PYTHON to the Python of an environment that has lightly-train and timm.")
    if sys.platform != "linux" or len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise UserError("The race gives each side its own cores, which needs Linux and at least two.")
    judge, half = Judge(setup.datasets[0], SCORED), len(cores) // 2
    start = judge.macro_auroc(load_encoder(START))
    jpegs = judge.others.read(np.arange(min(LEARNT_FROM, len(judge.others))))
    variables = QUIET | {"OMP_NUM_THREADS": str(half), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch, environment(variables), ThreadPoolExecutor(2) as sides:
        ours = sides.submit(_retlab_runs, Path(scratch, "retlab"), jpegs, cores[:half])
        theirs = sides.submit(_lightly_run, Path(scratch, "lightly"), jpegs, cores[-half:], python)
        runs = [*ours.result(), theirs.result()]

    gains = [judge.macro_auroc(run.encoder) - start for run in runs]
    rows = [["", f"Steps of {BATCH}", "Minutes", "Gain in macro AUROC", "Minus lightly-train's"]]
    for run, gain in zip(runs, gains, strict=True):
        figures = [with_interval(each.value, *each.interval(), "+.3f") for each in (gain, gain - gains[-1])]
        rows.append([run.side, str(run.steps), f"{run.seconds / 60:.1f}", *figures])
    rows[-1][-1] = ""
    method = f"Each side had {half} of the cores, and {len(jpegs)} photographs."
    return f"{aligned(rows)}\n{method} {START} scores {start.value:.3f} on {len(judge.scored)} others."


def _retlab_runs(home: Path, jpegs: list[bytes], cores: list[int]) -> list[Run]:
    """The shortest run that reads every photograph's views, then one that fills the race."""
    os.sched_setaffinity(0, cores)  # of this thread, and what it starts
    _write_photographs(home / "photos", jpegs, len(jpegs))
    short = _pretrain(home, len(jpegs) // BATCH // 2 + 1)
    shutil.rmtree(home / "cache")
    return [short, _pretrain(home, short.steps_that_fill_the_race)]


def _pretrain(home: Path, steps: int) -> Run:
    run, settings = home / f"run-{steps}", [f"--set=train.steps={steps}", "--set=views.join=false"]
    seconds = run_retlab(home, "pretrain", "--data", home / "photos", "--out", run, *settings).seconds
    images_per_second = json.loads((run / "summary.json").read_text())["images_per_second"]
    return Run("retlab", steps, seconds, BATCH / images_per_second, load_encoder(run))


def _lightly_run(home: Path, jpegs: list[bytes], cores: list[int], python: str) -> Run:
    os.sched_setaffinity(0, cores)
    for folder, name in (("start", START), ("teacher", TEACHER)):
        load_encoder(name).save(Location.of(home / folder))  # type: ignore[attr-defined]
    timed = _distil(python, home, home / "timed", jpegs, TIMED_STEPS)
    return _distil(python, home, home / "full", jpegs, timed.steps_that_fill_the_race)


def _distil(python: str, home: Path, run: Path, jpegs: list[bytes], steps: int) -> Run:
    _write_photographs(run / "photos", jpegs, steps * BATCH)  # its length is given in epochs
    seconds = run_process(home, python, "-c", DISTIL, home, run, BATCH).seconds
    encoder, saved = load_encoder(START), torch.load(run / "student.pt")
    encoder.model.load_state_dict(saved["weights"])
    return Run("lightly-train", steps, seconds, saved["step_seconds"], replace(encoder, name="lightly-train's encoder"))


def _write_photographs(folder: Path, jpegs: list[bytes], count: int) -> None:
    folder.mkdir(parents=True)
    for number, jpeg in enumerate(itertools.islice(itertools.cycle(jpegs), count)):
        (folder / f"{number}.jpg").write_bytes(jpeg)
