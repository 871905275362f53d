"""Dividing a dataset by a kept column, such as the site or the age. Every photograph is in one of the groups."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from retlab.data.dataset import Dataset
from retlab.data.labels.names import words
from retlab.errors import UserError
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import Flags

UNKNOWN = "unknown"
MOST_CODES = 12  # a column of more numbers is a quantity, unless they number clusters
MOST_GROUPS = 100  # beyond which the smallest are joined into one
SMALLEST_CELL = 5  # patients
CLUSTER_WORDS = {"site", "centre", "center", "clinic", "hospital", "institution", "practice", "department", "location"}
CLUSTER_WORDS |= {"country", "region", "city", "village", "cluster", "cohort", "source"}
DEVICE_WORDS = {"camera", "device", "scanner", "grader", "photographer"}
GROUP_WORDS = {"group", "band", "class", "category"}


def subgroups(dataset: Dataset, columns: Sequence[str]) -> dict[tuple[str, str], Flags]:
    """By column and group, the manifest's rows. A quantity is cut into thirds, and empty cells are a group too."""
    found: dict[tuple[str, str], Flags] = {}
    for column in columns:
        values = dataset.manifest[column].to_pylist() if column in dataset.label_columns else []
        unknown = np.array([value is None for value in values], bool)
        if unknown.all():
            continue
        groups = _thirds(np.array(values, float)) if is_quantity(dataset, column) else _categories(values)
        groups[UNKNOWN] = groups.get(UNKNOWN, unknown) | unknown
        found |= {(column, name): members for name, members in groups.items() if members.any()}
    return found


def require_columns(datasets: Collection[Dataset], columns: Sequence[str]) -> None:
    for column in columns:
        if all(column not in dataset.label_columns for dataset in datasets):
            raise UserError(f"No dataset has a column '{column}' for subgroups. Keep it with `prepare --keep`.")


def is_cluster(column: str) -> bool:
    """Whether its name says that it holds places, such as hospitals or countries."""
    return bool(CLUSTER_WORDS & set(words(column)))


def is_quantity(dataset: Dataset, column: str) -> bool:
    """Whether it holds measurements such as ages, which are summarised, and not codes, which are listed."""
    levels, title = dataset.manifest[column].drop_null().unique().to_pylist(), set(words(column))
    if not levels or isinstance(levels[0], str) or title & (CLUSTER_WORDS | DEVICE_WORDS | GROUP_WORDS):
        return False
    are_small_codes = all(isinstance(level, int) and 0 <= level <= MOST_CODES for level in levels)
    seldom_repeat = len(levels) * SMALLEST_CELL > len(np.unique(dataset.units))
    return "age" in title or len(levels) > MOST_CODES or (seldom_repeat and not are_small_codes)


def is_free_text(dataset: Dataset, column: str) -> bool:
    """Whether it holds names, dates or notes: words that most patients don't share with another."""
    levels = dataset.manifest[column].drop_null().unique().to_pylist()
    if len(levels) <= 2 or not isinstance(levels[0], str) or is_cluster(column):
        return False
    filled = dataset.manifest[column].is_valid().to_numpy()
    return 2 * len(levels) > len(np.unique(dataset.units[filled]))


def _categories(values: list[object]) -> dict[str, Flags]:
    cells = np.array(values, object)
    by_size = [level for level, _ in Counter(values).most_common() if level is not None]
    listed = by_size if len(by_size) <= MOST_GROUPS else by_size[: MOST_GROUPS - 1]
    groups = {str(level): cells == level for level in sorted(listed)}  # type: ignore[type-var]
    if smaller := set(by_size) - set(listed):
        groups[f"{len(smaller)} smaller groups"] = np.array([value in smaller for value in values])
    return groups


def _thirds(numbers: Floats) -> dict[str, Flags]:
    """Named by their rounded limits, so that no name gives away the youngest or the oldest patient's value."""
    thirds = np.nanquantile(numbers, [1 / 3, 2 / 3])
    spread = thirds[1] - thirds[0] or np.nanmax(numbers) - np.nanmin(numbers) or 1
    cuts = np.unique(thirds.round(-math.floor(math.log10(spread / 2))))
    if cuts[0] <= np.nanmin(numbers) < np.nanmax(numbers):  # a third or more have the lowest value
        cuts = np.unique(np.maximum(cuts, numbers[numbers > np.nanmin(numbers)].min()))
    names = [f"under {cuts[0]:g}", *(f"{low:g} to under {high:g}" for low, high in itertools.pairwise(cuts))]
    names.append(f"{cuts[-1]:g} or over")
    places = np.searchsorted(cuts, numbers, "right")
    return {name: (places == place) & ~np.isnan(numbers) for place, name in enumerate(names)}
