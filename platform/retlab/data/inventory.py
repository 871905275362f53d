"""All that is known of a source folder before its photographs are stored: files, labels and masks."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

from retlab.data.copies import as_signatures, copy_groups, signature
from retlab.data.dataset import MANIFEST, Dataset
from retlab.data.decoding import Unreadable
from retlab.data.dicom import pseudonym_key
from retlab.data.field_of_view import find_field
from retlab.data.labels.matching import PhotographIndex
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.labels.reader import Labelling, read_labels
from retlab.data.labels.tables import Grid, is_table, read_grids
from retlab.data.labels.value_map import ValueMap
from retlab.data.masks.classes import name_classes
from retlab.data.masks.pairing import STRAY_MASK, pair_masks, stray_masks
from retlab.data.masks.reading import NO_MASK_OPTIONS, MaskOptions
from retlab.data.photographs import (
    file_fingerprint,
    find_photographs,
    is_archive,
    is_hidden,
    may_be_dicom,
    packed_photographs,
    read_photograph,
)
from retlab.data.problems import Problem
from retlab.errors import UserError
from retlab.io.records import RECORD, fingerprint
from retlab.io.storage import FileEntry, Location

CLOCK_TICK = 1  # second, by which a file's time may lag a record's


@dataclass(frozen=True)
class Inventory:
    """A source folder's photographs, with their labels and masks."""

    source: Location
    labelling: Labelling
    masks: dict[str, dict[Location, str]]  # by photograph: each mask, and what its name says that it marks
    mask_options: MaskOptions
    pseudonym_key: bytes | None
    inputs: dict[str, Any]  # changes whenever the dataset would

    def relabelled(self, labelling: Labelling) -> Inventory:
        return replace(self, labelling=labelling, inputs=self.inputs | _label_inputs(labelling))

    @property
    def local_masks(self) -> list[Location]:
        return [mask for masks in self.masks.values() for mask in masks if mask.is_local]

    def masks_digest(self) -> str:
        return fingerprint([_digest(mask) for mask in self.local_masks])

    def rewritten_since(self, dataset: Dataset) -> list[str]:
        """The photographs that aren't what the dataset stored, and "a mask" if one isn't.

        `inputs` know files by name, size and date, which archives and `cp -p` can repeat. The time of a file's last
        change can't be set, so only files that changed after the dataset began are read again.
        """
        began = datetime.fromisoformat(dataset.record.provenance["created"]).timestamp() - CLOCK_TICK
        stored = zip(
            dataset.manifest["path"].to_pylist(), dataset.manifest["file_fingerprint"].to_pylist(), strict=True
        )
        touched = {path: digest for path, digest in stored if _changed_after(self.source / path, began)}
        rewritten = [path for path, digest in touched.items() if _digest(self.source / path) not in (digest, None)]
        stored_masks = dataset.record.details.get("mask_files")
        may_differ = stored_masks and any(_changed_after(mask, began) for mask in self.local_masks)
        return [*rewritten, "a mask"] if may_differ and self.masks_digest() != stored_masks else rewritten


def take_inventory(source: Location, options: LabelOptions, mask_options: MaskOptions = NO_MASK_OPTIONS) -> Inventory:
    mask_folder = mask_options.folder
    _check_folders(source, mask_folder)
    is_mixed = mask_folder == source  # the masks lie among the photographs
    files, links = source.files_and_links()
    images = find_photographs(source, files)
    if mask_folder and not is_mixed:
        images = [file for file in images if not mask_folder.holds(source / file.path)]
    strays = stray_masks(source, images, are_expected=is_mixed)
    sizes = {file.path: file.size for file in images if file.path not in strays}
    index = PhotographIndex(list(sizes), source.name)
    largest_copy = functools.partial(_largest_copy, source, sizes)

    packed = packed_photographs(source, files)
    tables = [file for file in files if file.path not in packed]
    value_map = ValueMap(_given_grids(options.maps))
    labelling = read_labels(index, _grids(source, tables, options), options, value_map, largest_copy) if sizes else None
    if labelling is None or not labelling.paths:
        cause = next((f" {path} is {remedy}." for path, remedy in packed.items()), "")
        raise UserError(f"There are no photographs in {source}.{cause}")
    labelling.problems += [Problem(path, "packed", f"it is {remedy}") for path, remedy in packed.items()]

    mask_files = find_photographs(mask_folder, mask_folder.files()) if mask_folder and not is_mixed else []
    mask_paths = sorted({*strays, *labelling.masks}) if is_mixed else [file.path for file in mask_files]
    paired, problems = pair_masks(labelling.paths, mask_paths or labelling.masks)
    if mask_folder and not paired:
        raise UserError(f"No mask in {mask_folder} is named for a photograph, as {labelling.paths[0]} with a suffix.")
    labelling.problems += problems + [Problem(path, "mask", STRAY_MASK) for path in sorted(strays) if not is_mixed]
    labelling.problems += [Problem(path, "link", fate) for path, fate in links.items() if not is_hidden(path)]
    classes = name_classes(paired, mask_folder.name if mask_folder else labelling.layout)
    masks = {path: {(mask_folder or source) / mask: classes[mask] for mask in own} for path, own in paired.items()}
    if mask_options.recorded and not masks:
        raise UserError("--mask-background and --masks-drawn-on need masks. Give their folder as --masks.")

    key = pseudonym_key() if any(map(may_be_dicom, labelling.paths)) else None
    inputs = {
        "source": str(source),
        "files": fingerprint([(file.path, file.size, file.modified_ns) for file in (*images, *mask_files)]),
        **_label_inputs(labelling),
        "masks": len(masks),
        **mask_options.recorded,
        "pseudonym_key": fingerprint(key)[:8] if key else None,
    }
    return Inventory(source, labelling, masks, mask_options, key, inputs)


def _check_folders(source: Location, mask_folder: Location | None) -> None:
    for folder in filter(None, (source, mask_folder)):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder.{' Unpack it first.' * is_archive(folder.name)}")
    if (source / RECORD).is_file() and (source / MANIFEST).is_file():
        raise UserError(
            f"{source} is a prepared dataset, which never changes. Prepare its source folder again instead."
        )
    if mask_folder and mask_folder.holds(source) and mask_folder != source:
        raise UserError(f"--masks {mask_folder} holds the photographs' folder. Give that one, or a folder of masks.")


def _largest_copy(source: Location, sizes: dict[str, int], paths: Sequence[str]) -> str | None:
    """The largest of these files, if they all show one photograph."""
    signatures = []
    for path in paths:
        try:
            with (source / path).open() as file:
                image = read_photograph(file, long_side=512).image
        except (Unreadable, OSError):
            return None
        signatures.append(signature(image, find_field(image).box))
    groups = copy_groups([fingerprint(stored) for stored in signatures], as_signatures(signatures))
    return max(paths, key=sizes.__getitem__) if len(set(groups)) == 1 else None


def _label_inputs(labelling: Labelling) -> dict[str, Any]:
    return {
        "layout": labelling.layout,
        "tasks": [str(task) for task in labelling.tasks],
        "labels": fingerprint(
            [labelling.columns, [asdict(task) for task in labelling.tasks], *labelling.graders.items()]
        ),
    }


def _within(source: Location, grid: Grid) -> Grid:
    """A table that lies in the source, with the folders that lead to it."""
    folders = grid.file.uri.removeprefix(source.uri).split("/")[1:-1] if source.holds(grid.file) else ()
    return replace(grid, folders=tuple(folders))


def _given_grids(tables: Sequence[str | Grid]) -> list[Grid]:
    by_table = ([table] if isinstance(table, Grid) else read_grids(Location(table)) for table in tables)
    return [grid for grids in by_table for grid in grids]


def _grids(source: Location, files: list[FileEntry], options: LabelOptions) -> list[Grid]:
    if options.tables:
        return [_within(source, grid) for grid in _given_grids(options.tables)]
    grids = []
    for file in files if options.layout != "plain" else ():
        if is_table(file.path) and not is_hidden(file.path):
            try:
                grids += [_within(source, grid) for grid in read_grids(source / file.path)]
            except UserError as error:  # nobody asked for this table, so the photographs go on
                grids.append(Grid(source / file.path, [], fault=str(error)))
    return grids


def _changed_after(file: Location, moment: float) -> bool:
    """An object store sets the date itself, so there the inputs tell."""
    return file.is_local and file.is_file() and os.stat(file.uri).st_ctime >= moment


def _digest(file: Location) -> str | None:
    try:
        with file.open() as stream:
            return file_fingerprint(stream)
    except OSError:  # the audit reports it
        return None
