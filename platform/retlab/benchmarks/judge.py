"""The score by which a race is judged. No test photograph is read."""

from __future__ import annotations

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from retlab.cluster.connection import Cluster
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.encoder import Encoder
from retlab.errors import UserError
from retlab.stats.bootstrap import Estimate, bootstrap
from retlab.stats.metrics import Weights, ranking
from retlab.workflows.features import features_of

FOLDS, C, DRAWS = 5, 0.003, 2000
FEWEST_OF_A_CLASS = 10


class Judge:
    """A logistic probe of each binary task, in folds by patient, on some of the training patients."""

    def __init__(self, dataset: Dataset, most_scored: int) -> None:
        """It takes at most half of the photographs. Those of the other patients are left to learn from."""
        tasks = [task for task in dataset.tasks.values() if task.kind == "binary"]
        if not tasks:
            raise UserError(f"{dataset.name} has no binary task on which to measure a gain.")
        truth = np.hstack([task.targets(dataset.manifest) for task in tasks])
        training = np.flatnonzero(dataset.manifest["split"].to_numpy() != "test")
        turn_of_patient = np.random.default_rng(0).permutation(dataset.units.max() + 1)
        shuffled = training[np.argsort(turn_of_patient[dataset.units[training]], kind="stable")]
        labelled = shuffled[~np.isnan(truth[shuffled]).any(1)]
        scored = labelled[: min(most_scored, len(training) // 2)]
        others = shuffled[~np.isin(dataset.units[shuffled], dataset.units[scored])]

        self.scored, self.others = (Corpus.of([dataset]).take(rows) for rows in (scored, others))
        rarer_class = np.minimum(truth[scored].sum(0), (1 - truth[scored]).sum(0))
        self.truth = truth[scored][:, rarer_class >= FEWEST_OF_A_CLASS]
        if not self.truth.size:
            raise UserError(f"No task of {dataset.name} has {FEWEST_OF_A_CLASS} photographs of each class to score.")
        self.units = np.unique(dataset.units[scored], return_inverse=True)[1]

    def macro_auroc(self, encoder: Encoder) -> Estimate:
        with Cluster() as cluster:
            features = features_of(cluster, encoder, self.scored)
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=C, class_weight="balanced"))
        options = {"groups": self.units, "cv": GroupKFold(FOLDS), "method": "decision_function"}
        logits = np.column_stack([cross_val_predict(probe, features, label, **options) for label in self.truth.T])
        return bootstrap(
            lambda counts: ranking("multilabel", self.truth, logits, Weights(counts, self.units)),
            int(self.units.max()) + 1,
            DRAWS,
            seed=0,
        )["auroc"]
