"""What a reader must know beside the scores: exposure in pre-training, the audit's findings, and subgroups."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from retlab.data.copies import as_signatures, copy_pairs
from retlab.data.labels.names import words
from retlab.encoders.origin import Origin
from retlab.evaluation.plan import Plan

MAX_SUBGROUPS = 12
AUDIT_FINDINGS = ("duplicate", "conflicting-labels", "split-leak", "patient-leak", "blank", "unreadable")


def exposure_warnings(plan: Plan, encoder: str, origin: Origin) -> Iterator[str]:
    seen_before = origin.photographs.read_table() if origin.photographs else None
    for name, dataset in plan.datasets.items():
        tested = plan.rows(name, tested_only=True)
        called = {dataset.layout} if dataset.layout not in ("plain", "folders") else set(words(dataset.name))
        if len(tested) and called & set(origin.datasets):
            yield f"The pre-training of '{encoder}' included {name}, so its scores there may be too high."
        if len(tested) and seen_before is not None:
            seen = np.isin(dataset.manifest["fingerprint"].to_pylist(), seen_before["fingerprint"].to_pylist())
            pairs = copy_pairs(dataset.signatures(), as_signatures(seen_before["signature"].to_pylist()))
            seen[[row for row, _ in pairs]] = True
            by_patient = np.isin(dataset.units, dataset.units[seen]) & ~seen
            if seen[tested].any() or by_patient[tested].any():
                yield (
                    f"The pre-training of '{encoder}' saw {seen[tested].sum()} of the {len(tested)} scored "
                    f"photographs of {name}, and the patients of {by_patient[tested].sum()} more, without labels."
                )


def audit_warnings(plan: Plan) -> Iterator[str]:
    for name, dataset in plan.datasets.items():
        details = dataset.record.details
        asked = [question.task for question in plan.questions if name in question.scored_on]
        for task, finding in details["shortcuts"].items():
            if any(task in (other.name, *other.columns) for other in asked):
                yield f"{name} has a camera shortcut: {finding}."
        if found := [f"{details['problems'][kind]} {kind}" for kind in AUDIT_FINDINGS if kind in details["problems"]]:
            yield f"The audit of {name} found: {', '.join(found)}."
        if asked and dataset.manifest["patient"].null_count == len(dataset.manifest):
            yield f"{name} has no patient IDs. If it holds both eyes of anyone, its intervals are too narrow."


def subgroups(manifest: pa.Table, columns: Sequence[str]) -> dict[tuple[str, str], NDArray[np.bool_]]:
    """The rows with each value of each column. Many numbers make thirds, and of many words the commonest count."""
    found = {}
    for column in (column for column in columns if column in manifest.column_names):
        values = np.array(manifest[column].to_pylist(), object)
        known = np.array([value is not None for value in values])
        levels, sizes = np.unique(values[known], return_counts=True)
        if len(levels) > MAX_SUBGROUPS and not isinstance(levels[0], str):
            numbers = values.astype(float)
            third = np.searchsorted(np.nanquantile(numbers, [1 / 3, 2 / 3]), numbers)
            for members in filter(np.any, (known & (third == index) for index in range(3))):
                found[column, f"{numbers[members].min():g} to {numbers[members].max():g}"] = members
        else:
            for level in sorted(levels[np.argsort(-sizes, kind="stable")[:MAX_SUBGROUPS]]):
                found[column, str(level)] = values == level
    return found
