"""What each part of a run's joined views adds, on training patients alone.

    python scripts/view_ablation.py RUN DATASET

A ridge probe of every binary task leaves out one patient at a time, which its closed form makes cheap.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import inv
from sklearn.preprocessing import scale

from retlab.cluster.connection import Cluster
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import with_views
from retlab.io.storage import Location
from retlab.stats.bootstrap import Estimate, bootstrap
from retlab.stats.metrics import Weights, ranking
from retlab.workflows.features import features_of

Array = NDArray[Any]
PENALTY, DRAWS = 2, 1000


def kernel(features: Array) -> Array:
    """[N, N]: the products of z-scored features, whose diagonal averages 1."""
    standardised = scale(features.astype(np.float64)).astype(np.float32)
    return np.asarray(standardised @ standardised.T / features.shape[1])


def macro_auroc(similarity: Array, truth: Array, patients: Array) -> Estimate:
    inverse = inv(similarity / similarity.diagonal().mean() + PENALTY * np.eye(len(truth), dtype=np.float32))
    predicted = truth - truth.mean(0)
    dual = inverse @ predicted
    for patient in range(patients.max() + 1):
        rows = np.flatnonzero(patients == patient)
        predicted[rows] -= np.linalg.solve(inverse[np.ix_(rows, rows)], dual[rows])

    def scores(counts: Array) -> dict[str, Any]:
        return {"auroc": ranking("multilabel", truth, predicted, Weights(counts, patients))["auroc"]}

    return bootstrap(scores, int(patients.max()) + 1, DRAWS, seed=0)["auroc"]


def main(run: str, folder: str) -> None:
    dataset = Dataset.open(Location.of(folder))
    rows = np.flatnonzero(dataset.manifest["split"].to_numpy() != "test")
    binary_tasks = [task for task in dataset.tasks.values() if task.kind == "binary"]
    truth = np.hstack([task.targets(dataset.manifest) for task in binary_tasks])[rows]
    patients = np.unique(dataset.units[rows], return_inverse=True)[1]

    views: Any = load_encoder(run)
    network = views.model
    with Cluster() as cluster:
        unmixed_views = with_views(views, network.changed(mixing=None))
        unmixed = features_of(cluster, unmixed_views, Corpus.of([dataset]).take(rows))
    widths = network.widths()
    columns = np.split(unmixed, np.cumsum(list(widths.values()))[:-1], 1)
    kernels = {part: network.parts[part] * kernel(own) for part, own in zip(widths, columns, strict=True)}

    of_all = np.sum(list(kernels.values()), 0)
    with_all = macro_auroc(of_all, truth, patients)
    print(f"all\t{with_all.value:.3f}")
    for part, own in kernels.items():
        change = macro_auroc(of_all - own, truth, patients) - with_all
        low, high = change.interval()
        print(f"without {part}\t{change.value:+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
