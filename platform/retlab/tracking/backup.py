"""Keeping a cluster's SQLite store under an s3:// RETLAB_HOME, so that its history outlives the head."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from retlab.io.storage import S3, Location


def backup_folder() -> Location | None:
    """None where the user has chosen a store, or where runs stay on this machine anyway."""
    home = os.environ.get("RETLAB_HOME", "")
    return Location.of(home) / "mlflow" if home.startswith(S3) and not os.environ.get("MLFLOW_TRACKING_URI") else None


def restore_store(database: Path) -> None:
    """A machine without a store begins with the newest copy. Call it under the store's lock."""
    if (folder := backup_folder()) and not database.exists() and (copies := (folder / "stores").files()):
        newest = max(copies, key=lambda copy: (copy.modified_ns, copy.path))  # S3 counts whole seconds
        Location.of(database).write_bytes((folder / f"stores/{newest.path}").read_bytes())


def back_up_store(database: Path) -> None:
    """Each store has a copy of its own, so that two clusters with one home never overwrite each other's."""
    if not (folder := backup_folder()):
        return
    with FileLock(f"{database}.lock"), tempfile.TemporaryDirectory() as scratch:
        if not (name := Path(f"{database}.id")).exists():
            name.write_text(f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
        copy = Path(scratch, "mlflow.db")
        with contextlib.closing(sqlite3.connect(database)) as store:
            store.execute("VACUUM INTO ?", [str(copy)])  # consistent, though another job may be writing
        (folder / f"stores/{name.read_text()}.db").write_bytes(copy.read_bytes())
