"""A model's README.md. It holds no photograph, file name or patient ID."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from retlab.encoders.names import is_own_code
from retlab.io.storage import Location
from retlab.models.manifest import ClassifierManifest, SegmenterManifest, read_manifest
from retlab.reports.formats import percent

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
        f"# {_as_text(subject)} on {_as_text(manifest.dataset)}",
        NOTICE,
        "\n".join(f"- {_as_text(fact)}" for fact in facts),
        *map(_as_text, notes),
        *([_as_table(table)] if table else []),
        *(f"Warning: {_as_text(warning)}" for warning in warnings),
        f"To use it: `{command}`",
    ]
    (folder / CARD).write_text("\n\n".join(paragraphs) + "\n")


def _as_text(value: object) -> str:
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
    header, *body = ([_as_text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
