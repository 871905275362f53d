"""A model's README.md. It holds no photograph, file name or patient ID."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from retlab.encoders.names import is_own_code
from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results
from retlab.evaluation.scoring import point_values, predictions_by_fit
from retlab.io.storage import Location
from retlab.models.manifest import ClassifierManifest, SegmenterManifest, read_manifest
from retlab.reports.formats import percent, with_interval

CARD = "README.md"
NOTICE = "**For research, not for diagnosis.** Other cameras and populations need their own test."


def write_card(
    folder: Location, notes: Sequence[str] = (), table: Sequence[Sequence[str]] = (), warnings: Sequence[str] = ()
) -> None:
    """What the model in this folder is, and then its results: paragraphs, a table with its header, and warnings."""
    manifest = read_manifest(folder)
    if isinstance(manifest, SegmenterManifest):
        subject, facts = f"Masks of {', '.join(manifest.classes)}", [*_training_facts(manifest)]
    else:
        subject, facts = manifest.outcome or manifest.task.name, [*_task_facts(manifest), *_training_facts(manifest)]
    command = "retlab predict THIS_FOLDER PHOTOS --out predictions.csv"
    if is_own_code((manifest.encoder.loaded_as or {}).get("name", "")):
        command += " --encoder YOUR_FILE.py:CLASS"
    paragraphs = [
        f"# {as_text(subject)} on {as_text(manifest.dataset)}",
        NOTICE,
        "\n".join(f"- {as_text(fact)}" for fact in facts),
        *map(as_text, notes),
        *([_as_table(table)] if table else []),
        *(f"Warning: {as_text(warning)}" for warning in warnings),
        f"To use it: `{command}`",
    ]
    (folder / CARD).write_text("\n\n".join(paragraphs) + "\n")


def as_text(value: object) -> str:
    """Never read as Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&#~!$]|(?<!\w)_)", r"\\\1", " ".join(str(value).split()))


def _task_facts(manifest: ClassifierManifest) -> Iterator[str]:
    yield f"Task: {manifest.task}."
    if manifest.task.classes and manifest.task.kind != "binary":
        yield f"Classes: {', '.join(manifest.task.classes)}."
    if manifest.aim:
        metric, share = manifest.aim
        yield f"The threshold was set for at least {percent(share, 'g')} {metric}."
    if manifest.recalibrated_on:
        yield f"It was recalibrated on {manifest.recalibrated_on}."
    elif manifest.protocol != "fit" and manifest.temperature == 1 and manifest.task.kind != "regression":
        yield "Its probabilities are not calibrated: validation held one class, or no mistake."


def _training_facts(manifest: ClassifierManifest | SegmenterManifest) -> Iterator[str]:
    encoder = manifest.encoder
    kept = [epoch["epoch"] for epoch in manifest.epochs if epoch.get("kept")]
    how = f"fine-tuned, keeping epoch {kept[0]} of {len(manifest.epochs)}" if encoder.tuned and kept else "frozen"
    where = "Its weights are in this folder." if encoder.stored else "It is loaded by name, and verified."
    yield f"Encoder: {encoder.name}, {how}. {where} Its licence applies to this model."

    validation = f" and {manifest.validation_labels} validation" if manifest.validation_labels else ""
    images = "synthetic images" if manifest.synthetic else "photographs"
    yield f"Data: {manifest.train_labels} training{validation} {images} of {manifest.dataset}."
    if manifest.folds > 1:
        yield f"This is fold {manifest.fold} of a cross-validation's {manifest.folds} fits, counted from 0."


def _as_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = ([as_text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


# FORMER
SHOWN = ("auroc", "macro_f1", "r2", "mae", "sensitivity_at_specificity", "specificity_reached", "calibrated ece")


def model_card(about: Mapping[str, Any], results: Results, cell: Cell, warnings: Sequence[str]) -> str:
    cohort, encoder = results.plan.cohort_of(cell), about["encoder"]
    kept = [row["epoch"] for row in about["epochs"] if row["kept"]]
    how = f"fine-tuned, keeping epoch {kept[0]} of {len(about['epochs'])}" if kept else "frozen, under a linear probe"
    where = "Its weights are in this folder." if encoder["stored"] else "It is loaded by name, and verified."
    part = "validation" if results.plan.settings.splits.score_on != "test" else "test"
    lines = [
        f"# {as_text(cell.task)} on {as_text(cell.dataset)}",
        "",
        "**For research, not for diagnosis.** Other cameras and populations need their own test.",
        "",
        f"- Task: {as_text(cohort.task)}.",
        *([f"- Classes: {as_text(', '.join(cohort.task.classes))}."] if cohort.task.classes else []),
        f"- Encoder: {as_text(cell.encoder)}, {how}. {where} Its licence applies to this model.",
        f"- Data: {about['train_labels']} training and {about['validation_labels']} validation "
        f"{'synthetic images' if about['synthetic'] else 'photographs'} of {as_text(cell.dataset)}.",
    ]
    if about["threshold"] is not None:
        negatives = int((cohort.targets[cohort.splits.folds[about["fold"]].val] == 0).sum())
        aim = f"at least {100 * about['specificity']:g}% specificity"
        lines.append(f"- The decision's threshold gives {aim} on the {negatives} negative validation photographs.")
    if about["temperature"] == 1 and cohort.task.kind != "regression":
        lines.append("- Its probabilities are not calibrated: validation held one class, or no mistake.")
    if about["folds"] > 1:
        own = [fit for fit in predictions_by_fit(results.predictions[cell]) if fit.fold == about["fold"]]
        value = point_values(cohort.task.kind, own)[metric := results.metric_of(cell)]
        lines.append(
            f"- This is fold {about['fold']} of a cross-validation's {about['folds']} fits, counted from 0. On its own "
            f"{len(own[0].rows)} {part} photographs, {METRIC_TITLES[metric]} is "
            f"{'undefined' if math.isnan(value) else f'{value:.3f}'}. The table is the mean of all the fits."
        )
    cells = [cell._replace(dataset=name) for name in cohort.scored_on]
    scores = [results.scores[one] for one in cells]
    titles = (f"{as_text(one.dataset)}{', external' * one.is_external} ({results.headcount(one)})" for one in cells)
    table = [[f"On {part} data, with 95% intervals", *titles], ["---"] * (1 + len(scores))]
    table += [[m, *(with_interval(*s.intervals[m]) for s in scores)] for m in SHOWN if m in scores[0].intervals]
    lines += ["", *(f"| {' | '.join(row)} |" for row in table), ""]
    if warnings:
        lines += ["The evaluation's warnings:", "", *(f"- {as_text(warning)}" for warning in warnings), ""]
    name = (encoder["loaded_as"] or {}).get("name", "")
    own_code = " --encoder YOUR_FILE.py:CLASS" * is_own_code(name)
    return "\n".join([*lines, f"To use it: `retlab predict THIS_FOLDER PHOTOS --out predictions.csv{own_code}`", ""])
