"""A model that classifies photographs: an encoder under a calibrated linear head."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from retlab.config.fit import Aim
from retlab.data.tasks import Task
from retlab.encoders.encoder import Encoder
from retlab.evaluation.probe import Head
from retlab.io.records import provenance
from retlab.models.familiarity import Familiarity
from retlab.models.manifest import ClassifierManifest
from retlab.stats.bootstrap import Floats
from retlab.stats.calibration import lowest_positive_risk
from retlab.stats.metrics import is_one_of_many, probabilities


@dataclass(frozen=True)
class Model:
    """An encoder with a fitted, calibrated classifier."""

    manifest: ClassifierManifest
    encoder: Encoder
    head: Head
    familiarity: Familiarity

    @property
    def task(self) -> Task:
        return self.manifest.task

    @property
    def projected(self) -> bool:
        return self.manifest.encoder.projected

    @property
    def thresholds(self) -> Floats:
        """On the head's logits: one, or one for each label."""
        return np.atleast_1d(np.asarray(self.manifest.threshold or 0, float))

    @property
    def risk_thresholds(self) -> list[float]:
        """The risk from which each output is called positive. Only binary and multi-label tasks have any."""
        if self.task.kind not in ("binary", "multilabel"):
            return []
        risks = lowest_positive_risk(self.thresholds / self.manifest.temperature)
        return list(np.broadcast_to(risks, len(self.head.bias)).tolist())

    def probabilities(self, logits: Floats) -> Floats:
        """The head's logits [N, outputs] to calibrated probabilities [N, classes]. A regression's values stay."""
        chances = probabilities(self.task.kind, logits / self.manifest.temperature)
        return np.hstack([1 - chances, chances]) if self.task.kind == "binary" else chances

    def called(self, logits: Floats) -> list[int]:
        """The class, or the labels, that one photograph's logits decide for."""
        if is_one_of_many(self.task.kind):
            return [int(logits.argmax())]
        above = logits > self.thresholds
        return [int(above[0])] if self.task.kind == "binary" else np.flatnonzero(above).tolist()

    def recalibrated(
        self, slopes: Floats, intercepts: Floats, thresholds: Floats, aim: Aim | None, cohort: str, **entries: Any
    ) -> Model:
        """A copy for another site, whose calibrated logits are `slopes * logits + intercepts`.

        `thresholds` are on those new logits. `entries` are further changes to the manifest.
        """
        scale = slopes / self.manifest.temperature
        head = replace(self.head, weight=self.head.weight * scale, bias=self.head.bias * scale + intercepts)
        threshold = float(thresholds[0]) if self.task.kind == "binary" else thresholds.tolist() or None
        aims = {"sensitivity": None, "specificity": None} | dict([aim] if aim else [])
        changes = {"temperature": 1, "threshold": threshold, "recalibrated_on": cohort, "provenance": provenance()}
        return replace(self, head=head, manifest=self.manifest.model_copy(update=changes | aims | entries))

    def head_arrays(self) -> dict[str, Any]:
        """What the head's file holds."""
        head = {name: getattr(self.head, name) for name in ("mean", "std", "weight", "bias")}
        return head | {f"familiarity.{name}": array for name, array in vars(self.familiarity).items()}

    @classmethod
    def from_arrays(cls, manifest: ClassifierManifest, encoder: Encoder, arrays: dict[str, Any]) -> Model:
        familiarity = Familiarity(*(arrays[f"familiarity.{name}"] for name in ("centre", "basis", "variances")))
        return cls(manifest, encoder, head_from_arrays(arrays), familiarity)


def head_from_arrays(arrays: dict[str, Any]) -> Head:
    return Head(arrays["mean"], arrays["std"], arrays["weight"], arrays["bias"], c=math.nan)
