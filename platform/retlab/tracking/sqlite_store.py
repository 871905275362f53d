"""The SQLite store: making it whole or not at all, and keeping a copy under an s3:// RETLAB_HOME.

MLflow makes a store table by table, and can't go on from half of them. The copy lets a cluster's history outlive its
head.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from retlab.io.storage import S3, Location
from retlab.tracking.location import SQLITE


def ensure_store(database: Path) -> None:
    """Leaves a complete store at `database`: the one there, its newest copy, or a new one. Call it under its lock."""
    if database.exists() and _is_half_made(database):
        database.replace(f"{database}.half-made")
    if not database.exists():
        Path(f"{database}-journal").unlink(missing_ok=True)  # SQLite would apply it to the new store
        restore_store(database)
    if not database.exists():
        _create(database)


def _is_half_made(database: Path) -> bool:
    """`experiments` is MLflow's first table, and its row `Default` is the last thing that MLflow makes."""
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as store:
        tables = {name for (name,) in store.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        if "experiments" not in tables:
            return not tables
        return store.execute("SELECT 1 FROM experiments").fetchone() is None


def _create(database: Path) -> None:
    import mlflow

    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "mlflow.db")
        mlflow.MlflowClient(f"{SQLITE}{draft}")
        Location.of(database).write_bytes(draft.read_bytes())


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
