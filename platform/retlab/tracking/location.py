"""Where the tracking store is, and what it may be given."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import urlsplit

from retlab.io import workspace

SQLITE = "sqlite:///"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{workspace.working_folder() / 'mlflow.db'}"


def shown_uri() -> str:
    """Without a user name, password or query."""
    parts = urlsplit(tracking_uri())
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.scheme else parts.path


def is_on_this_machine() -> bool:
    """A server on loopback may be a tunnel, so only a store that is a file counts."""
    return urlsplit(tracking_uri()).scheme in ("sqlite", "file")


def takes_pictures(wanted: bool | None, synthetic: bool) -> bool:
    """Unless the user has said, no picture of a real eye is logged."""
    return synthetic if wanted is None else wanted


def sqlite_file() -> Path | None:
    uri = tracking_uri().partition("?")[0]
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None
