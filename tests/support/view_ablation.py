"""What each part of a run's joined views adds, on training patients alone: `python view_ablation.py RUN DATASET`.

A ridge probe of every binary task leaves out one patient at a time, which its closed form makes cheap.
"""

import sys

import numpy as np
from scipy.linalg import inv
from sklearn.preprocessing import scale

from retlab.cluster.connection import Cluster
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.loading import load_encoder
from retlab.encoders.timm_models import with_views
from retlab.io.storage import Location
from retlab.stats.bootstrap import bootstrap
from retlab.stats.metrics import Weights, ranking
from retlab.workflows.features import features_of

PENALTY, DRAWS = 2, 1000


def kernel(features):
    standardised = scale(features.astype(np.float64)).astype(np.float32)
    return standardised @ standardised.T / features.shape[1]


def macro_auroc(similarity, truth, patients):
    inverse = inv(similarity / similarity.diagonal().mean() + PENALTY * np.eye(len(truth), dtype=np.float32))
    predicted = truth - truth.mean(0)
    dual = inverse @ predicted
    for rows in (np.flatnonzero(patients == patient) for patient in range(patients.max() + 1)):
        predicted[rows] -= np.linalg.solve(inverse[np.ix_(rows, rows)], dual[rows])

    def scores(counts):
        weights = Weights(counts, patients)
        first = ranking("binary", truth[:, :1], predicted[:, :1], weights)["auroc"]
        return {"macro": ranking("multilabel", truth, predicted, weights)["auroc"], "first task": first}

    return bootstrap(scores, int(patients.max()) + 1, DRAWS, seed=0)


def main(run, folder):
    dataset, views = Dataset.open(Location.of(folder)), load_encoder(run)
    network = views.model
    rows = np.flatnonzero(dataset.manifest["split"].to_numpy() != "test")
    truth = np.hstack([task.targets(dataset.manifest) for task in dataset.tasks.values() if task.kind == "binary"])[
        rows
    ]
    encoders = load_encoder(f"{run}/start"), with_views(views, network.changed(mixing=None))
    with Cluster() as cluster:
        start, unmixed = (features_of(cluster, one, Corpus.of([dataset]).take(rows)) for one in encoders)
    columns = np.split(unmixed, np.cumsum([*network.widths().values()]), 1)
    parts = {part: network.parts[part] * kernel(one) for part, one in zip(network.widths(), columns, strict=False)}
    arms = {"start": kernel(start), "all": sum(parts.values())}
    arms |= {f"{part} alone": one for part, one in parts.items()}
    arms |= {f"without {part}": arms["all"] - one for part, one in parts.items()}
    arms["without any texture"] = parts["whole"] + parts["lesions"]
    patients = np.unique(dataset.units[rows], return_inverse=True)[1]
    found = {name: macro_auroc(one, truth, patients) for name, one in arms.items()}
    for name, scores in found.items():
        for metric, own in scores.items():
            gain = own - found["all" if name.startswith("without") else "start"][metric]
            print(name, metric, f"{own.value:.4f}", *(f"{v:+.4f}" for v in (gain.value, *gain.interval())), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
