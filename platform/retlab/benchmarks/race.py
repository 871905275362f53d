"""The time to a better encoder: the default recipe, beside lightly-train's distillation.

lightly-train is no dependency of retlab's. It runs in an environment of its own, with its usage reporting off.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from retlab.benchmarks.commands import run_process, run_retlab
from retlab.benchmarks.inputs import Setup
from retlab.cluster.connection import Cluster
from retlab.cluster.local_ray import environment
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.selection import select_for_pretraining
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import load_encoder
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.reports.formats import with_interval
from retlab.reports.terminal import aligned
from retlab.stats.bootstrap import Estimate, bootstrap
from retlab.stats.metrics import Weights, ranking
from retlab.workflows.features import features_of

START, TEACHER, BATCH = "dinov2-small", "dinov2-base", 16
SCORED, FOLDS, C, DRAWS = 1200, 5, 0.003, 2000
QUIET = {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "LIGHTLY_TRAIN_POSTHOG_KEY": "", "NO_ALBUMENTATIONS_UPDATE": "1"}
DISTIL = """
import sys, lightly_train, timm, torch
home, run, batch = sys.argv[1:]
student, teacher = (timm.create_model(f"local-dir:{home}/{name}", pretrained=True) for name in ("start", "teacher"))
lightly_train.pretrain(
    out=f"{run}/out", data=f"{run}/photos", model=student, method="distillation", method_args={"teacher": teacher},
    epochs=1, batch_size=int(batch), num_workers=1, loggers={"tensorboard": None}, callbacks={"model_checkpoint": None},
)
torch.save(student.state_dict(), f"{run}/student.pt")
"""


def race_lightly_train(setup: Setup) -> str:
    """Whole runs of a quarter of the steps, and of all of them. No test photograph is read."""
    if not (python := shutil.which(os.environ.get("RETLAB_LIGHTLY_PYTHON", ""))):
        raise UserError("Set RETLAB_LIGHTLY_PYTHON to the Python of an environment that has lightly-train and timm.")
    dataset, steps = setup.datasets[0], setup.steps
    judge, corpus = Judge(dataset), select_for_pretraining([dataset]).corpus
    with tempfile.TemporaryDirectory() as scratch:
        home, runs = Path(scratch), []
        for folder, name in (("start", START), ("teacher", TEACHER)):
            load_encoder(name).save(Location.of(home / folder))  # type: ignore[attr-defined]
        for length in sorted({max(1, steps // 4), steps}):
            runs += [("lightly-train", length, *_distil(python, home, corpus, length))]
            run = home / f"retlab-{length}"
            cost = run_retlab(home, "pretrain", "--data", dataset.folder, f"--set=train.steps={length}", "--out", run)
            runs += [("retlab", length, cost.seconds, load_encoder(run))]
    start, rows = judge.macro_auroc(load_encoder(START)), [["", f"Steps of {BATCH}", "Seconds", "Gain in macro AUROC"]]
    for name, length, seconds, encoder in sorted(runs, key=lambda run: run[:2]):
        gain = judge.macro_auroc(encoder) - start
        rows.append([name, str(length), f"{seconds:.0f}", with_interval(gain.value, *gain.interval(), "+.3f")])
    return f"{aligned(rows)}\n{START} scores {start.value:.3f}, cross-validated on {len(judge.rows)} photographs."


class Judge:
    """A logistic probe of each binary task, in folds by patient, on some of the training photographs."""

    def __init__(self, dataset: Dataset) -> None:
        tasks = [task for task in dataset.tasks.values() if task.kind == "binary"]
        if not tasks:
            raise UserError(f"{dataset.name} has no binary task on which to measure a gain.")
        truth = np.hstack([task.targets(dataset.manifest) for task in tasks])
        usable = np.flatnonzero((dataset.manifest["split"].to_numpy() != "test") & ~np.isnan(truth).any(1))
        order = np.random.default_rng(0).permutation(dataset.units.max() + 1)[dataset.units[usable]]
        self.rows = np.sort(usable[np.argsort(order, kind="stable")[:SCORED]])
        self.corpus, self.truth = Corpus.of([dataset]).take(self.rows), truth[self.rows]
        self.units = np.unique(dataset.units[self.rows], return_inverse=True)[1]

    def macro_auroc(self, encoder: Encoder) -> Estimate:
        with Cluster() as cluster:
            features = features_of(cluster, encoder, self.corpus)
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=C, class_weight="balanced"))
        options = {"groups": self.units, "cv": GroupKFold(FOLDS), "method": "decision_function"}
        logits = np.column_stack([cross_val_predict(probe, features, label, **options) for label in self.truth.T])
        return bootstrap(
            lambda counts: ranking("multilabel", self.truth, logits, Weights(counts, self.units)),
            int(self.units.max()) + 1,
            DRAWS,
            seed=0,
        )["auroc"]


def _distil(python: str, home: Path, corpus: Corpus, steps: int) -> tuple[float, Encoder]:
    """Its seconds, and its encoder. Like retlab, it sees each photograph once."""
    (photos := home / f"lightly-{steps}/photos").mkdir(parents=True)
    for number, stored in enumerate(corpus.read(np.random.default_rng(0).permutation(len(corpus))[: steps * BATCH])):
        (photos / f"{number}.jpg").write_bytes(stored)
    with environment(QUIET):
        seconds = run_process(home, python, "-c", DISTIL, home, photos.parent, BATCH).seconds
    encoder = load_encoder(START)
    encoder.model.load_state_dict(torch.load(photos.parent / "student.pt"))
    return seconds, replace(encoder, name="lightly-train's encoder")
