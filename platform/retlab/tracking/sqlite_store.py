"""Making the SQLite store, whole or not at all. MLflow makes one table by table, and can't go on from half of them."""

from __future__ import annotations

import contextlib
import sqlite3
import tempfile
from pathlib import Path

from retlab.io.storage import Location
from retlab.tracking.backup import restore_store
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
