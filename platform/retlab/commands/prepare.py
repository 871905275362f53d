"""`retlab prepare`: a folder of photographs and its labels become a dataset and an audit."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from retlab.cluster.connection import Cluster
from retlab.config.common import PrepareSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.dataset import VALUES
from retlab.data.inventory import take_inventory
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.labels.tables import Grid, grid_of_frame, tidy
from retlab.data.labels.value_map import UnreadableValues, Value
from retlab.data.masks.reading import MaskOptions
from retlab.data.problems import MEANINGS
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import Location, PathLike
from retlab.workflows.datasets import prepare_inventory, write_values

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class PrepareResult:
    """Where the dataset is, what it holds, and what its audit found."""

    out: str
    photographs: int
    layout: str
    splits: dict[str, int]
    tasks: list[str]
    problems: dict[str, int]  # rows of problems.csv, by kind
    without_patient: int = 0  # photographs
    values: str | None = None  # the file that lists the tables' values, to correct and give back as `map`

    def __str__(self) -> str:
        splits = ", ".join(f"{count} {split}" for split, count in self.splits.items() if split != "none")
        lines = [f"Prepared {self.photographs} photographs{f' ({splits})' if splits else ''}, layout {self.layout}."]
        lines += [f"  {count:>6} {kind}: {MEANINGS[kind]}" for kind, count in self.problems.items()]
        if self.tasks and self.without_patient == self.photographs:
            lines.append(
                f"  {self.photographs:>6} have no patient, so a person's eyes can't be kept together. "
                "Give --patient COLUMN or --patient-pattern."
            )
        lines += [f"Dataset: {self.out}", f"Audit:   {self.out}/report.html"]
        if self.values:
            lines.append(f"Values:  {self.values} (to join spellings, correct it and give it as --map)")
        return "\n".join(lines)


def prepare(
    photos: PathLike,
    out: PathLike,
    *,
    labels: Sequence[PathLike | DataFrame] | PathLike | DataFrame = (),
    label: Sequence[str] | str = (),
    patient: str | None = None,
    image_column: str | None = None,
    split_column: str | None = None,
    keep: Sequence[str] | str = (),
    missing: Sequence[str] | str = (),
    masks: PathLike | None = None,
    layout: str | None = None,
    positive: Sequence[str] | str = (),
    patient_pattern: str | None = None,
    mask_background: str | int | None = None,
    masks_drawn_on: str | None = None,
    map: PathLike | DataFrame | None = None,
    right_label: Sequence[str] | str = (),
    left_label: Sequence[str] | str = (),
    grader: str | None = None,
    visit: str | None = None,
    overrides: Overrides = None,
) -> PrepareResult:
    """Write the photographs under `photos` as a dataset in `out`. The arguments are those of `retlab prepare`."""
    settings = resolve(PrepareSettings, overrides)
    source, mask_folder = workspace.source(photos), workspace.source(masks) if masks else None
    folder = workspace.output(out, outside=[source, *filter(None, [mask_folder])])
    options = LabelOptions(
        tables=_tables(labels, "labels"),
        labels=workspace.several(label),
        right_labels=workspace.several(right_label),
        left_labels=workspace.several(left_label),
        patient=patient,
        grader=grader,
        visit=visit,
        image_column=image_column,
        split_column=split_column,
        keep=workspace.several(keep),
        missing=tuple(tidy(text) for text in workspace.several(missing)),
        maps=() if map is None else _tables(map, "map"),
        layout=layout,
        positive=tuple(tidy(text) for text in workspace.several(positive)),
        patient_pattern=patient_pattern,
    )
    mask_options = MaskOptions(mask_folder, None if mask_background is None else str(mask_background), masks_drawn_on)
    try:
        inventory = take_inventory(source, options, mask_options)
    except UnreadableValues as error:
        raise UserError(f"{error} {_offer_a_map(error.values, folder)}".strip()) from None
    with Cluster() as cluster:
        dataset = prepare_inventory(cluster, inventory, folder, settings)
    details, manifest = dataset.record.details, dataset.manifest
    return PrepareResult(
        str(folder),
        len(manifest),
        dataset.layout,
        details["splits"],
        list(dataset.tasks),
        details["problems"],
        manifest["patient"].null_count,
        str(folder / VALUES) if (folder / VALUES).is_file() else None,
    )


def _offer_a_map(values: Sequence[Value], out: Location) -> str:
    """There is no dataset yet to hold the list of values, so it goes beside it. One that is there may be the user's."""
    if not values:
        return ""
    file = out.parent / f"{out.name}-{VALUES}"
    if not file.is_file():
        write_values(file, values)
    return f"Or correct `becomes` in {file}, which lists the values, and give it as --map."


def _tables(labels: Any, argument: str) -> tuple[str | Grid, ...]:
    is_one = isinstance(labels, Mapping) or hasattr(labels, "to_csv") or hasattr(labels, "columns")
    tables: list[str | Grid] = []
    for number, table in enumerate([labels] if is_one else workspace.several(labels), 1):
        if isinstance(table, str | os.PathLike | Location):
            tables.append(str(workspace.source(table)))
        elif hasattr(table, "to_csv"):
            tables.append(grid_of_frame(table, f"DataFrame {number}"))
        else:
            raise UserError(
                f"{argument} takes the path of a table or a pandas DataFrame, not a {type(table).__name__}."
            )
    return tuple(tables)
