"""Encoders' macro AUROC, and each one's paired gain over those before it: `python ridge_gains.py DATASET ENCODER...`.

The probe is `view_ablation`'s, whose penalty is fixed, so that it is less noisy than `evaluate`'s on a small set.
"""

import itertools
import sys

import numpy as np
from view_ablation import kernel, macro_auroc

from retlab.cluster.connection import Cluster
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.loading import load_encoder
from retlab.io.storage import Location
from retlab.workflows.features import features_of


def main(folder, *encoders):
    dataset = Dataset.open(Location.of(folder))
    binary_tasks = [task for task in dataset.tasks.values() if task.kind == "binary"]
    truth = np.hstack([task.targets(dataset.manifest) for task in binary_tasks])
    patients = np.unique(dataset.units, return_inverse=True)[1]
    scores = {}
    with Cluster() as cluster:
        for name in encoders:
            features = features_of(cluster, load_encoder(name), Corpus.of([dataset]))
            scores[name] = macro_auroc(kernel(features), truth, patients)
            print(name, *(f"{metric} {score.value:.3f}" for metric, score in scores[name].items()), sep="\t")
    for earlier, later in itertools.combinations(encoders, 2):
        for metric, score in scores[later].items():
            gain = score - scores[earlier][metric]
            print(f"{later} minus {earlier}", metric, *(f"{v:+.3f}" for v in (gain.value, *gain.interval())), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
