"""Surveying a source folder's masks before any of them is stored."""

from __future__ import annotations

from retlab.cluster.connection import Cluster
from retlab.cluster.mapping import map_calls
from retlab.cluster.placement import Workload
from retlab.data.inventory import Inventory
from retlab.data.mask_reading import Legends, Surveyed, legends_of, survey_masks
from retlab.reports.terminal import progress_bar


def mask_legends(cluster: Cluster, inventory: Inventory) -> Legends:
    """For each photograph, how to read each of its masks. What was decided is added to the inventory's notes."""
    if not inventory.masks:
        return {}
    calls = [(inventory.source / path, list(files)) for path, files in inventory.masks.items()]
    surveyed: Surveyed = {}
    with progress_bar("Surveying masks", len(calls)) as advance:
        for done, found in enumerate(map_calls(cluster, survey_masks, calls, Workload("files", len(calls))), 1):
            surveyed |= found
            advance(done, "")
    legends, notes = legends_of(inventory.masks, surveyed, inventory.mask_options)
    inventory.labelling.notes += notes
    return legends
