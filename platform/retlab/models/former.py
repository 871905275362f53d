"""The writers of format 1, until their callers use `write_model`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save

from retlab.data.provenance import Provenance, describe_photographs
from retlab.encoders.encoder import Encoder
from retlab.encoders.timm_models import TimmEncoder
from retlab.encoders.weights import write_with_notes
from retlab.evaluation.fitting import Fit
from retlab.evaluation.photographs import Features
from retlab.evaluation.plan import Cell, Plan
from retlab.evaluation.probe import Head
from retlab.io.records import provenance
from retlab.io.storage import Location
from retlab.models.familiarity import Familiarity
from retlab.models.folders import ENCODER, HEAD, PATTERN, TUNED, pattern_features
from retlab.models.folders import fold_folder as model_folder

ABOUT, FORMAT_VERSION = "model.json", 1


def write_head(folder: Location, head: Head, familiarity: Familiarity, encoder: Encoder, projected: bool) -> None:
    arrays = {key: value for key, value in vars(head).items() if key != "c"}
    arrays |= {f"familiarity.{key}": value for key, value in vars(familiarity).items()}
    arrays[PATTERN] = pattern_features(encoder, projected)
    (folder / HEAD).write_bytes(save({key: np.ascontiguousarray(value) for key, value in arrays.items()}))


def describe_encoder(
    encoder: Encoder, name: str, stored: bool, precision: str, tuned: bool = False, projected: bool = False
) -> dict[str, Any]:
    """For `model.json`."""
    return {
        "name": name,
        "fingerprint": encoder.fingerprint,
        "stored": stored,
        "loaded_as": None if stored else encoder.origin.loaded_as,
        "tuned": tuned,
        "preprocessing": asdict(encoder.preprocessing),
        "readout": encoder.readout,
        "projected": projected,
        "precision": precision,
    }


class ModelWriter:
    """Writes each fit of one evaluation as a folder that predicts by itself."""

    def __init__(self, evaluation: Location, plan: Plan) -> None:
        self.folder, self.plan = evaluation, plan
        self._provenance = provenance()
        self._stored: dict[str, Location] = {}  # by fingerprint: the probes of one encoder share its files
        self._described = functools.cache(lambda dataset: describe_photographs(plan.datasets[dataset]))

    def write(
        self,
        cell: Cell,
        fit: Fit,
        encoder: Encoder,
        features: Mapping[str, Features],
        epochs: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """`model.json` comes last, so a folder that has it is whole."""
        assert fit.head
        cohort, dataset, settings = self.plan.cohort_of(cell), self.plan.datasets[cell.dataset], self.plan.settings
        folder, tuned = model_folder(self.folder, cell, fit.fold), bool(epochs)
        projected = settings.features.projected and encoder.projection is not None
        stored = isinstance(encoder, TimmEncoder) and not projected and (tuned or not _can_be_downloaded(encoder))
        split = cohort.splits.folds[fit.fold]
        fitted_on = Provenance.of(self._described(cell.dataset).take(np.r_[split.train, split.val]), labelled=True)
        (encoder.provenance | fitted_on).write(folder)
        if stored:
            self._store(encoder.inheriting(fitted_on) if tuned else encoder, folder / ENCODER)
        elif tuned:
            write_with_notes(folder / TUNED, encoder.model.state_dict(), None)

        own = features[cell.dataset]
        write_head(folder, fit.head, Familiarity.fit(own[split.train], own[split.val]), encoder, projected)
        about = {
            "format_version": FORMAT_VERSION,
            "dataset": cell.dataset,
            "synthetic": dataset.synthetic,
            "task": asdict(cohort.task),
            "protocol": cell.protocol,
            "fold": fit.fold,
            "folds": len(cohort.splits.folds),
            "train_labels": fit.train_labels,
            "validation_labels": fit.validation_labels,
            "prepare": dataset.record.inputs["settings"],
            "encoder": describe_encoder(encoder, cell.encoder, stored, settings.features.precision, tuned, projected),
            "c": None if tuned else fit.head.c,
            "epochs": list(epochs),
            "temperature": fit.temperature,
            "threshold": None if math.isnan(fit.threshold) else fit.threshold,
            "specificity": cohort.specificity,
            "provenance": self._provenance,
        }
        (folder / ABOUT).write_json(about)

    def _store(self, encoder: Any, folder: Location) -> None:
        first = self._stored.setdefault(encoder.fingerprint, folder)
        if first == folder:
            encoder.save(folder)
            return
        for entry in first.files():
            (first / entry.path).copy_to(folder / entry.path)


def _can_be_downloaded(encoder: Encoder) -> bool:
    name = (encoder.origin.loaded_as or {}).get("name")
    return name is not None and "@" not in name and "local-dir:" not in name


def write_segmenter(folder: Location, encoder: Encoder, head: Any, about: Mapping[str, Any]) -> None:
    """`model.json` comes last, so a folder that has it is whole."""
    if stored := isinstance(encoder, TimmEncoder) and not _can_be_downloaded(encoder):
        encoder.save(folder / ENCODER)
    write_with_notes(folder / HEAD, head.state_dict() | {PATTERN: torch.tensor(pattern_features(encoder, False))}, None)
    described = describe_encoder(encoder, encoder.name, stored, "float32")
    own = {"kind": "segmenter", "format_version": 100, "encoder": described, "provenance": provenance()}
    (folder / ABOUT).write_json({**own, **about})
