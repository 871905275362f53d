"""The faults of a data set that inflate results: copies, leaks, gaps in the labels and camera shortcuts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from retlab.data.copies import independent_units
from retlab.data.problems import Problem
from retlab.data.quality import Quality
from retlab.data.tasks import Task
from retlab.errors import some_of

NO_SPLIT = "none"
Row = dict[str, Any]
# For the shortcut check:
STRONG_AUROC = 0.75
MIN_PER_SIDE = 10
MAX_PHOTOGRAPHS = 5000
FOLDS = 5


@dataclass(frozen=True)
class Shortcut:
    """How well one task is predicted from a photograph's size, shape and border, without the retina."""

    task: str
    auroc: float | None  # the mean over classes; None where there are too few photographs
    easiest_class: str = ""
    easiest_auroc: float = 0
    chance_margin: float = 0  # three standard errors of that AUROC, were there nothing to find

    @property
    def is_strong(self) -> bool:
        return self.easiest_auroc >= max(STRONG_AUROC, 0.5 + self.chance_margin)

    def __str__(self) -> str:
        easiest = "" if self.auroc == self.easiest_auroc else f" ({self.easiest_auroc:.2f} for {self.easiest_class})"
        return f"image size, shape and border alone predict {self.task} with AUROC {self.auroc:.2f}{easiest}"


@dataclass(frozen=True)
class Audit:
    """What the audit found in a manifest."""

    problems: list[Problem]
    copies: list[list[int]]  # rows of the manifest
    splits: dict[str, int]
    class_counts: dict[str, dict[str, dict[str, int]]]  # task, class, split
    shortcuts: list[Shortcut]
    ungradable: list[bool]  # for each row
    ungradable_by_class: dict[str, dict[str, tuple[int, int]]]  # task, class: those flagged, and all

    @property
    def problem_counts(self) -> dict[str, int]:
        return dict(Counter(problem.problem for problem in self.problems))


def audit(
    manifest: pa.Table, tasks: Sequence[Task], known: Sequence[Problem] = (), quality: Sequence[Quality] = ()
) -> Audit:
    """`quality` has an entry for each row, or none."""
    labels = list(dict.fromkeys(column for task in tasks for column in task.columns))
    rows = manifest.select(["path", "split", "patient", "file_fingerprint", "blank", *labels]).to_pylist()
    copies = [members for members in _rows_by(manifest["group"].to_pylist()).values() if len(members) > 1]
    shortcuts = _check_shortcuts(manifest, tasks)
    problems = [
        *known,
        *(problem for members in copies for problem in _copy_problems([rows[i] for i in members], labels)),
        *_patient_leaks(rows),
        *_missing_patients(rows),
        *(
            Problem(row["path"], "no-label", "it has no label for any task")
            for row in rows
            if _is_unlabelled(row, labels)
        ),
        *(Problem(row["path"], "blank", "it is nearly black, or one colour") for row in rows if row["blank"]),
        *(
            Problem(row["path"], "ungradable", f"{measured.reason} (quality {measured.score:.2f})")
            for row, measured in zip(rows, quality, strict=False)
            if measured.ungradable and not row["blank"]
        ),
        *(Problem("", "shortcut", str(shortcut)) for shortcut in shortcuts if shortcut.is_strong),
    ]
    splits = [row["split"] or NO_SPLIT for row in rows]
    sizes = {split: count for split in ("train", "val", "test", NO_SPLIT) if (count := splits.count(split))}
    classes = {task.name: _members(task, manifest) for task in tasks}
    flagged = np.array([measured.ungradable for measured in quality] or [False] * len(rows))
    counts = {
        task: {name: dict(Counter(np.array(splits)[chosen].tolist())) for name, chosen in members.items()}
        for task, members in classes.items()
    }
    rates = {
        task: {name: (int(flagged[chosen].sum()), int(chosen.sum())) for name, chosen in members.items()}
        for task, members in classes.items()
    }
    problems.sort(key=lambda problem: (problem.problem, problem.path))
    return Audit(problems, copies, sizes, counts, shortcuts, flagged.tolist(), rates)


def _rows_by(keys: Sequence[object]) -> dict[object, list[int]]:
    members = defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            members[key].append(index)
    return members


def _is_unlabelled(row: Row, labels: list[str]) -> bool:
    return bool(labels) and all(row[label] is None for label in labels)


def _copy_problems(copies: list[Row], labels: list[str]) -> Iterator[Problem]:
    """Each copy after the first gets a row that names an earlier one."""
    for place, row in enumerate(copies[1:], 1):
        earlier = copies[: min(place, 50)]
        twin = next((other for other in earlier if other["file_fingerprint"] == row["file_fingerprint"]), None)
        kind = "an exact copy of" if twin else "a resized, re-encoded or re-exposed copy of"
        yield Problem(row["path"], "duplicate", f"{kind} {(twin or copies[0])['path']}")
        if other := next((o for o in earlier if row["split"] and o["split"] not in (None, row["split"])), None):
            yield Problem(
                row["path"], "split-leak", f"it is in {row['split']}, and its copy {other['path']} in {other['split']}"
            )
        for other in earlier:
            pairs = ((name, row[name], other[name]) for name in labels)
            if differences := [f"{name} {a} against {b}" for name, a, b in pairs if None not in (a, b) and a != b]:
                yield Problem(
                    row["path"],
                    "conflicting-labels",
                    f"it differs from its copy {other['path']}: {some_of(differences)}",
                )
                break


def _missing_patients(rows: list[Row]) -> list[Problem]:
    unknown = [Problem(row["path"], "no-patient", "its patient isn't known") for row in rows if not row["patient"]]
    return unknown if len(unknown) < len(rows) else []


def _patient_leaks(rows: list[Row]) -> Iterator[Problem]:
    for members in _rows_by([row["patient"] if row["split"] else None for row in rows]).values():
        first = rows[members[0]]
        for row in (rows[index] for index in members if rows[index]["split"] != first["split"]):
            detail = f"it is in {row['split']}, and the same patient's {first['path']} in {first['split']}"
            yield Problem(row["path"], "patient-leak", detail)


def _members(task: Task, manifest: pa.Table) -> dict[str, NDArray[np.bool_]]:
    targets = task.targets(manifest)
    if task.kind == "regression":
        members = {"labelled": ~np.isnan(targets[:, 0])}
    elif task.kind == "multilabel":
        members = {name: targets[:, index] == 1 for index, name in enumerate(task.classes)}
    else:
        members = {name: targets[:, 0] == index for index, name in enumerate(task.classes)}
    if (unlabelled := np.asarray(np.isnan(targets).all(1))).any():
        members["(no label)"] = unlabelled
    return members


def _check_shortcuts(manifest: pa.Table, tasks: Sequence[Task]) -> list[Shortcut]:
    if not tasks:
        return []
    width, height = (manifest[name].to_numpy() for name in ("width", "height"))
    features = np.column_stack([width, height, width / height, manifest["border"].to_pylist()])
    units = independent_units(manifest["group"].to_pylist(), manifest["patient"].to_pylist())
    return [_shortcut(task, task.targets(manifest), features, units) for task in tasks]


def _shortcut(
    task: Task, targets: NDArray[np.float64], features: NDArray[np.float64], units: NDArray[np.int64]
) -> Shortcut:
    """Out-of-fold AUROC of a small forest, for each class against the rest. No patient is on both sides of a fold."""
    from sklearn.ensemble import ExtraTreesRegressor
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import GroupKFold, cross_val_predict

    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(targets).any(1)))[:MAX_PHOTOGRAPHS]
    if len(np.unique(units[rows])) < 2 * MIN_PER_SIDE:
        return Shortcut(task.name, None)
    sides = {
        name: side
        for name, side in _sides(task, targets[rows]).items()
        if min(side.sum(), (~side).sum()) >= MIN_PER_SIDE
    }
    if not sides:
        return Shortcut(task.name, None)
    truth = np.column_stack(list(sides.values())).astype(float)
    forest = ExtraTreesRegressor(50, min_samples_leaf=3, max_features=0.5, random_state=0)
    folds = GroupKFold(FOLDS, shuffle=True, random_state=0)
    scores = cross_val_predict(forest, features[rows], truth.squeeze(), groups=units[rows], cv=folds).reshape(
        truth.shape
    )
    aurocs = {name: float(roc_auc_score(side, scores[:, column])) for column, (name, side) in enumerate(sides.items())}
    easiest = max(aurocs, key=lambda name: aurocs[name])
    positives = int(sides[easiest].sum())
    margin = 3 * ((len(rows) + 1) / (12 * positives * (len(rows) - positives))) ** 0.5
    return Shortcut(task.name, sum(aurocs.values()) / len(aurocs), easiest, aurocs[easiest], margin)


def _sides(task: Task, targets: NDArray[np.float64]) -> dict[str, NDArray[np.bool_]]:
    if task.kind == "regression":
        return {"the upper half": targets[:, 0] > np.median(targets)}
    if task.kind == "multilabel":
        return {name: targets[:, index] == 1 for index, name in enumerate(task.classes)}
    return {name: targets[:, 0] == index for index, name in enumerate(task.classes) if index or task.kind != "binary"}
