"""A fitted probe on disk: `head.safetensors` and `model.json`, with no pickle."""

from __future__ import annotations

import math
import re
from dataclasses import asdict
from typing import Any

import numpy as np
from safetensors.numpy import save

from retlab.evaluation.fitting import Fit
from retlab.evaluation.plan import Cell, Question
from retlab.records import fingerprint
from retlab.storage import Location

FORMAT_VERSION = 1


def save_head(models: Location, cell: Cell, question: Question, fit: Fit, encoder: dict[str, Any]) -> None:
    assert fit.head
    parts = (cell.dataset, cell.task, cell.encoder)
    safe = [re.sub(r"[^\w-]+", "-", part)[:60] for part in parts]
    name = ".".join([*safe, f"fold{fit.fold}"] + ([] if tuple(safe) == parts else [fingerprint(parts)[:6]]))
    tensors = {key: np.ascontiguousarray(value) for key, value in vars(fit.head).items() if key != "c"}
    (models / name / "head.safetensors").write_bytes(save(tensors))
    about = {
        "format_version": FORMAT_VERSION,
        "dataset": cell.dataset,
        "task": asdict(question.task),
        "fold": fit.fold,
        "folds": len(question.splits.folds),
        "encoder": encoder,
        "c": fit.head.c,
        "temperature": fit.temperature,
        "threshold": None if math.isnan(fit.threshold) else fit.threshold,
        "specificity": question.specificity,
    }
    (models / name / "model.json").write_json(about)
