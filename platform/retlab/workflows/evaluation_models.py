"""An evaluation's `models/`: a folder that predicts by itself, for each fold of each cell that leaves a model."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from retlab.cluster.connection import Cluster
from retlab.data.provenance import Provenance, describe_photographs
from retlab.encoders.encoder import Encoder
from retlab.evaluation.cohorts import Cohort
from retlab.evaluation.fitting import Fit
from retlab.evaluation.mask_training import MaskResult, MaskTraining
from retlab.evaluation.photographs import Features
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.results import Row
from retlab.io.storage import Location
from retlab.models.familiarity import Familiarity
from retlab.models.folders import fold_folder
from retlab.models.manifest import ClassifierManifest, EncoderEntry, SegmenterManifest
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter
from retlab.models.writing import write_model
from retlab.workflows.feature_precision import probe_precision


class ModelWriter:
    """Writes the models of one evaluation."""

    def __init__(self, cluster: Cluster, evaluation: Location, plan: Plan) -> None:
        self.cluster, self.evaluation, self.plan = cluster, evaluation, plan
        self._saved_encoders: dict[str, Location] = {}  # the probes of one encoder share its files
        self._described = functools.cache(lambda dataset: describe_photographs(plan.datasets[dataset]))

    def write_classifier(
        self, cell: Cell, fit: Fit, encoder: Encoder, features: Mapping[str, Features], epochs: Sequence[Row] = ()
    ) -> None:
        """A probe or, with its `epochs`, a fine-tuning."""
        assert fit.head
        cohort, options = self.plan.cohort_of(cell), self.plan.settings.features
        precision = options.precision if epochs else probe_precision(self.cluster, encoder, options)
        manifest = ClassifierManifest(
            **self._facts(cell, cohort, fit.fold),
            encoder=EncoderEntry.of(encoder, precision, cell.encoder, bool(epochs), options.projected),
            epochs=list(epochs),
            task=cohort.task,
            c=None if epochs else fit.head.c,
            temperature=fit.temperature,
            threshold=None if math.isnan(fit.threshold) else fit.threshold,
            specificity=cohort.specificity,
        )
        split, own = cohort.splits.folds[fit.fold], features[cell.dataset]
        self._write(cell, cohort, Model(manifest, encoder, fit.head, Familiarity.fit(own[split.train], own[split.val])))

    def write_segmenter(self, cell: Cell, fit: MaskTraining, result: MaskResult, encoder: Encoder) -> None:
        manifest = SegmenterManifest(
            **self._facts(cell, fit.cohort, fit.fold),
            encoder=EncoderEntry.of(encoder, "float32"),
            classes=fit.cohort.task.classes,
            thresholds=result.thresholds,
            canvas=fit.canvas,
            head=fit.head_kind,
            channels=fit.settings.segment.channels,
        )
        self._write(cell, fit.cohort, Segmenter(manifest, encoder, result.head.state_dict()))

    def _facts(self, cell: Cell, cohort: Cohort, fold: int) -> dict[str, Any]:
        """What both kinds of manifest hold."""
        dataset, split = self.plan.datasets[cell.dataset], cohort.splits.folds[fold]
        return {
            "protocol": cell.protocol,
            "dataset": cell.dataset,
            "synthetic": dataset.synthetic,
            "prepare": dataset.record.inputs["settings"],
            "fold": fold,
            "folds": len(cohort.splits.folds),
            "train_labels": len(split.train),
            "validation_labels": len(split.val),
        }

    def _write(self, cell: Cell, cohort: Cohort, model: Model | Segmenter) -> None:
        split = cohort.splits.folds[model.manifest.fold]
        fitted_on = Provenance.of(self._described(cell.dataset).take(np.r_[split.train, split.val]), labelled=True)
        write_model(fold_folder(self.evaluation, cell, model.manifest.fold), model, fitted_on, self._saved_encoders)
