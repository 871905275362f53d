"""The `retlab.json` in each output folder: its kind, format version, inputs, provenance and state."""

from __future__ import annotations

import contextlib
import hashlib
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from retlab.errors import UserError
from retlab.io import migrations
from retlab.io.leases import LEASE_PREFIX, sole_writer
from retlab.io.storage import PARTIAL_SUFFIX, Location

RECORD = "retlab.json"
KINDS = ("dataset", "run", "evaluation", "search", "analysis", "replication", "fit", "validation", "similar")
FORMAT_VERSIONS = dict.fromkeys(KINDS, 1)
PACKAGES = ("retlab", "ray", "torch", "timm", "kornia", "numpy", "pillow", "pyarrow", "scikit-learn", "mlflow")


class RecordedSettings(dict[str, Any]):
    """A job's settings among its inputs. A record that is older than a setting is taken to have that one's default."""

    defaults: Mapping[str, Any] = {}
    given: Mapping[str, Any] = {}  # those that a user or a recipe set


@dataclass
class Record:
    """What a folder's `retlab.json` holds."""

    kind: str
    format_version: int
    inputs: dict[str, Any]  # all that decides the result: the same inputs resume, others are refused
    provenance: dict[str, Any]
    complete: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def is_from_earlier_release(self) -> bool:
        return migrations.IDENTITY_VERSION not in self.inputs

    def changes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The stored and the given value, by dotted name, wherever they differ. Only the given inputs are compared."""
        stored, now = map(flatten, migrations.comparable_inputs(self, json.loads(json.dumps(inputs))))
        settings = {key: value for key, value in inputs.items() if isinstance(value, RecordedSettings)}
        defaults = flatten({key: value.defaults for key, value in settings.items()})
        given = flatten({key: value.given for key, value in settings.items()})
        before = {name: default for name, default in defaults.items() if name in now} | stored
        changes = {}
        for name in sorted(before.keys() | now.keys()):
            is_unused_addition = name in inputs and name not in self.inputs and not now.get(name)
            is_former_default = name not in given and migrations.was_default(self, name, before.get(name))
            if before.get(name) != now.get(name) and not is_unused_addition and not is_former_default:
                changes[name] = (before.get(name), now.get(name))
        return changes

    def write(self, folder: Location) -> None:
        (folder / RECORD).write_json(asdict(self))


def read_record(folder: Location) -> Record | None:
    if not (folder / RECORD).is_file():
        return None
    stored = (folder / RECORD).read_json()
    try:
        kind, version = stored["kind"], stored["format_version"]
        refuse_newer(folder, kind, version, FORMAT_VERSIONS.get(kind, 0))
        return Record(**stored)
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / RECORD} is damaged, or isn't retlab's.") from error


def refuse_newer(location: Location, kind: str, version: int, known: int) -> None:
    if version > known:
        raise UserError(f"{location} was written by a newer retlab ({kind} format {version}). Upgrade to open it.")


def existing_record(folder: Location, kind: str, inputs: Mapping[str, Any]) -> Record | None:
    """The record of an earlier job with these inputs, or None for a free folder. Anything else is refused.

    Only the given top-level inputs are compared, so settings can be checked before the data is known.
    """
    record = read_record(folder)
    if record is None:
        paths = [entry.path for entry in folder.files()]
        if RECORD in paths:  # another job has just begun here
            return existing_record(folder, kind, inputs)
        foreign = [path for path in paths if not path.endswith(PARTIAL_SUFFIX) and not path.startswith(LEASE_PREFIX)]
        if foreign or folder.is_file():
            raise UserError(f"{folder} already holds files that aren't a retlab {kind}. Choose another --out.")
        return None
    if record.kind != kind:
        raise UserError(f"{folder} holds a retlab {record.kind}, not a retlab {kind}. Choose another --out.")
    changes = [
        f"  {name.removeprefix('settings.')}: {before} there, {now} now"
        for name, (before, now) in record.changes(inputs).items()
    ]
    if changes:
        remedy = "Choose another --out, or repeat the earlier command to resume it."
        raise UserError("\n".join([f"{folder} holds a retlab {kind} that was made differently:", *changes, remedy]))
    return record


def claim(folder: Location, kind: str, inputs: Mapping[str, Any]) -> Record:
    """The folder's record, written now if the folder is new."""
    record = existing_record(folder, kind, inputs)
    if record is None:
        record = Record(kind, FORMAT_VERSIONS[kind], {**inputs, migrations.IDENTITY_VERSION: 2}, provenance())
        record.write(folder)
    return record


@contextlib.contextmanager
def claimed(folder: Location, kind: str, inputs: Mapping[str, Any], wait: bool = False) -> Iterator[Record]:
    """`claim`, with other jobs kept out of the folder. It may have been finished by one that held it before."""
    existing_record(folder, kind, inputs)  # so that nothing is written into a folder that isn't ours
    with sole_writer(folder, wait):
        record = claim(folder, kind, inputs)
        for name in folder.names():  # beside the record, another job may be writing its lease
            (folder / name).remove_partial_files()
        yield record


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def fingerprint(value: Any) -> str:
    """A short digest of bytes, or of anything that JSON can hold."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:20]


def refined(digest: str, further: Any) -> str:
    """An identity in two parts: the `digest` of a thing's content, and one of all else that decides its results."""
    return f"{digest}+{fingerprint(further)[:12]}"


def provenance() -> dict[str, Any]:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"created": created, "commit": _commit(), "versions": package_versions()}


def package_versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _commit() -> str | None:
    checkout = Path(__file__).parents[3]
    try:
        if (checkout / ".git").exists():
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        origin = json.loads(metadata.distribution("retlab").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    except (OSError, KeyError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
