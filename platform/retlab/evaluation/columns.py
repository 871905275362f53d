"""The columns of saved predictions. A matrix is stored as a column of lists."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from retlab.stats.bootstrap import Floats

SHIFTED = "logits under "  # before a shift's name
VECTOR_SCALED = "vector_scaled_logits"
POSITIONS = "positions"  # where an ordinal task's classes lie on its scale


def constant_columns(constants: Mapping[str, object], columns: Mapping[str, Any]) -> pa.Table:
    """A table that repeats the `constants` in every row, before the `columns`."""
    length = len(next(iter(columns.values())))
    return pa.table({name: pa.repeat(value, length) for name, value in constants.items()} | dict(columns))


def as_lists(matrix: Floats) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1]), matrix.ravel())


def as_matrix(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.combine_chunks().flatten().to_numpy().reshape(len(column), -1))
