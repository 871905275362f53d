"""Columns such as age and sex, as the features of a model that the photograph is compared with."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from retlab.clinical.development import FeatureSet
from retlab.data.dataset import Dataset
from retlab.data.labels.codes import suspected_codes
from retlab.data.labels.values import NUMBER
from retlab.data.read_plan import Indices
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.subgroups import is_free_text, is_quantity
from retlab.stats.bootstrap import Floats


def covariate_features(dataset: Dataset, task: Task, columns: Sequence[str], rows: Indices) -> FeatureSet:
    """For these rows. Each column has an equal share of the variance, however many features it takes."""
    blocks = [_encoded(dataset, task, column, rows) for column in columns]
    shares = [np.full(block.shape[1], 1 / block.shape[1] / len(blocks)) for block in blocks]
    return FeatureSet(np.hstack(blocks).astype(np.float32), np.concatenate(shares))


def _encoded(dataset: Dataset, task: Task, column: str, rows: Indices) -> Floats:
    """A measurement, with whether it is missing; or an indicator of each category, of which missing is one."""
    if column not in dataset.label_columns:
        raise UserError(
            f"{dataset.name} has no column '{column}' for a covariate. Its columns are: "
            f"{some_of(dataset.label_columns, 20)}. Keep another with `prepare --keep`."
        )
    if column in task.columns:
        raise UserError(f"'{column}' holds the label of {task.name}, so it can't be a covariate.")
    cells = dataset.manifest[column].take(rows).to_pylist()
    if len(set(cells)) < 2:
        raise UserError(f"The covariate '{column}' is the same, or empty, for all the labelled photographs.")
    codes = suspected_codes(cells)  # such as 999 among ages, or "unknown" among words
    if is_quantity(dataset, column):
        if codes:
            raise UserError(
                f"The covariate '{column}' holds {some_of(codes)}, which may be a code for no value. "
                f"If so, prepare the dataset with --missing '{column}={codes[0]:g}'."
            )
        numbers = np.array(cells, float)[:, None]
        return np.hstack([numbers, np.isnan(numbers)]) if None in cells else numbers
    cells = [None if cell in codes else cell for cell in cells]
    levels = sorted(set(cells) - {None})
    words = [level for level in levels if not NUMBER.fullmatch(str(level))]
    if 0 < len(words) < len(levels) / 2:
        raise UserError(
            f"The covariate '{column}' holds numbers, and also {some_of(words)}. "
            "Say what those become with `prepare --map`."
        )
    if is_free_text(dataset, column):
        raise UserError(f"Most patients have a '{column}' of their own, so no model can learn from it.")
    return np.array([[cell == level for level in dict.fromkeys(cells)] for cell in cells], float)
