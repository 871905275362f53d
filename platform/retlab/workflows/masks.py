"""Surveying a source folder's masks before any of them is stored."""

from __future__ import annotations

from retlab.data.inventory import Inventory
from retlab.runtime.cluster import Cluster
from retlab.storage import Location


def mask_legends(cluster: Cluster, inventory: Inventory) -> dict[str, dict[Location, str]]:
    """For each photograph, how to read each of its masks."""
    return inventory.masks
