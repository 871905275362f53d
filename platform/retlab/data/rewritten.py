"""Source files that were given other contents after a dataset was made of them, at the same size and date.

A dataset's inputs know files by name, size and date, which archives and `cp -p` can repeat. The time of a file's last
change can't be set, so only files that changed after the dataset began are read again.
"""

from __future__ import annotations

import hashlib
import os
from datetime import datetime

from retlab.data.dataset import Dataset
from retlab.data.inventory import Inventory
from retlab.io.records import fingerprint
from retlab.io.storage import Location

CLOCK_TICK = 1  # second, by which a file's time may lag the record's


def masks_digest(inventory: Inventory) -> str:
    return fingerprint([_digest(mask) for mask in _masks(inventory)])


def rewritten(inventory: Inventory, dataset: Dataset) -> list[str]:
    """The photographs that aren't what the dataset stored, and "a mask" if one isn't."""
    began = datetime.fromisoformat(dataset.record.provenance["created"]).timestamp() - CLOCK_TICK
    stored = dataset.manifest.select(["path", "file_fingerprint"]).to_pydict()
    found = [
        path
        for path, digest in zip(stored["path"], stored["file_fingerprint"], strict=True)
        if _changed_after(inventory.source / path, began) and _digest(inventory.source / path) not in (digest, None)
    ]
    stored_masks = dataset.record.details.get("mask_files")  # an earlier release kept none
    may_differ = stored_masks and any(_changed_after(mask, began) for mask in _masks(inventory))
    return [*found, "a mask"] if may_differ and masks_digest(inventory) != stored_masks else found


def _masks(inventory: Inventory) -> list[Location]:
    return [mask for masks in inventory.masks.values() for mask in masks if mask.is_local]


def _changed_after(file: Location, moment: float) -> bool:
    """An object store sets the date itself, so there the inputs tell."""
    return file.is_local and file.is_file() and os.stat(file.uri).st_ctime >= moment


def _digest(file: Location) -> str | None:
    try:
        with file.open() as stream:
            return hashlib.sha256(stream.read()).hexdigest()[:20]
    except OSError:  # the audit reports it
        return None
