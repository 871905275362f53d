"""Refusing, before any work, a path that the cluster's other nodes can't reach."""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import ask_other_nodes
from retlab.errors import UserError, first_line
from retlab.io.records import fingerprint
from retlab.io.storage import PARTIAL_SUFFIX, Location

NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "virtiofs", "fuse.")
REMEDY = (
    "On several nodes, the data, --out and RETLAB_HOME (the cache, and the default --out) must each be an s3:// path, "
    "or on a mount that all nodes share. If it is on one, name that mount in RETLAB_SHARED_PATHS."
)


def require_shared(cluster: Cluster, reads: Iterable[Location] = (), writes: Iterable[Location] = ()) -> None:
    """Each node is asked what it sees. For nodes that an autoscaler has yet to start, the kind of mount decides."""
    if cluster.is_local():
        return
    reads, writes = list(reads), list(writes)
    if cluster.capacity().may_grow:
        for location in reads + writes:
            if location.is_local and not is_network_mount(location) and not is_declared_shared(location):
                raise UserError(f"{location} is on this node's own disk, and the cluster will add nodes.\n{REMEDY}")
    with contextlib.ExitStack() as markers:
        probes = {location: location for location in reads}
        for location in writes:
            probes[location] = marker = _nearest_folder(location) / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
            marker.write_bytes(b"")
            markers.callback(marker.remove)
        _compare(probes)


def is_declared_shared(location: Location) -> bool:
    folders = re.split(f"[{os.pathsep},]", os.environ.get("RETLAB_SHARED_PATHS", ""))
    return any(Location.of(folder.strip()).holds(location) for folder in folders if folder.strip())


def is_network_mount(location: Location, table: Path = Path("/proc/mounts")) -> bool:
    mounts = [line.split()[1:3] for line in table.read_text().splitlines()] if table.exists() else []
    above = {point: kind for point, kind in mounts if Location(point.replace("\\040", " ")).holds(location)}
    return bool(above) and above[max(above, key=len)].startswith(NETWORK_FILESYSTEMS)


def _compare(probes: dict[Location, Location]) -> None:
    def sight(probe: Location) -> str:
        if probe.is_local and probe.is_dir():
            return fingerprint([name for name in probe.names() if not name.startswith(".")])
        return str(probe.exists())

    def look() -> dict[Location, str]:
        """Sent by value, so that the nodes import little."""
        sights = {}
        for location, probe in probes.items():
            try:
                sights[location] = sight(probe)
            except Exception as error:
                sights[location] = f": {first_line(error)}"
        return sights

    ours = {where: sight(probe) for where, probe in probes.items()}
    for address, theirs in ask_other_nodes(look):
        for location, seen in theirs.items():
            if seen != ours[location]:
                reason = seen if seen.startswith(":") else "."
                remedy = REMEDY if location.is_local else "Give every node the same AWS_ENDPOINT_URL and access."
                raise UserError(f"The node at {address} can't see {location}{reason}\n{remedy}")


def _nearest_folder(location: Location) -> Location:
    """A refused job leaves no folder behind."""
    while location.is_local and not os.path.isdir(location.uri):
        location = location.parent
    return location
