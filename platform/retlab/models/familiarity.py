"""How far a photograph's features lie from the training photographs'. It keeps no photograph's own features."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from retlab.evaluation.probe import Features
from retlab.stats.bootstrap import Floats

COMPONENTS, PHOTOGRAPHS_PER_COMPONENT = 32, 8
QUANTILE, MARGIN = 0.99, 1.2


@dataclass(frozen=True)
class Familiarity:
    """The Mahalanobis distance under probabilistic PCA, in which all the minor directions share one variance."""

    centre: Floats  # [D]
    basis: Floats  # [D, k]
    variances: Floats  # [k + 1]: along each column of the basis, and then in any other direction

    @classmethod
    def fit(cls, train: Features, val: Features) -> Familiarity:
        """Scaled on validation, since the training photographs lie closer to their own components than new ones."""
        from sklearn.utils.extmath import randomized_svd  # which `predict` would wait a second for

        centre = train.mean(0, np.float64)
        centred, (count, width) = train - centre, train.shape
        kept = max(1, min(COMPONENTS, count // PHOTOGRAPHS_PER_COMPONENT, width // 2))
        _, lengths, directions = randomized_svd(centred, kept, random_state=0)
        total, major = (centred**2).sum() / count, lengths**2 / count
        variances = np.r_[major, (total - major.sum()) / max(1, width - kept)].clip(1e-6 * total / width + 1e-12)
        unscaled = cls(centre, directions.T, variances)
        limit = MARGIN * np.quantile(unscaled.distance(val), QUANTILE)
        return replace(unscaled, variances=variances * (limit or 1) ** 2)

    def distance(self, features: Features) -> Floats:
        """[N]. Above 1 is unfamiliar."""
        centred = features - self.centre
        along = centred @ self.basis
        rest = ((centred - along @ self.basis.T) ** 2).sum(1, keepdims=True)
        return np.asarray(np.sqrt((np.hstack([along**2, rest]) / self.variances).sum(1)))

    def spread_along(self, weights: Floats, deviations: Floats) -> float:
        """About the standard deviation of `features @ weights` in training. `deviations` are each feature's own."""
        along = (weights @ self.basis) ** 2
        variance = np.r_[along, weights @ weights - along.sum()] @ self.variances
        total = self.variances[:-1].sum() + self.variances[-1] * (len(weights) - len(along))
        return float(np.sqrt(variance / total * (deviations**2).sum()))  # the ratio undoes the scaling in `fit`
