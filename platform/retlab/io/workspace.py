"""Where things go when the user doesn't say."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from retlab.errors import UserError
from retlab.io.storage import Location, PathLike


def working_folder() -> Path:
    """The current folder, unless that is Ray's copy of `--working-dir`, which it deletes after the job."""
    current = Path.cwd()
    return Path.home() / "retlab" if "working_dir_files" in current.parts else current


def output(path: PathLike, outside: Sequence[Location] = ()) -> Location:
    is_absolute = isinstance(path, Location) or "://" in os.fspath(path)
    location = Location.of(path if is_absolute else working_folder() / Path(str(path)).expanduser())
    for folder in outside:
        if folder.holds(location):
            raise UserError(f"{location} is inside {folder}, which retlab never writes to. Choose a folder outside it.")
    return location


def source(path: PathLike) -> Location:
    """An input. In an uploaded job, a relative path may also name an earlier job's output."""
    location = Location.of(path)
    return location if not location.is_local or location.exists() or not output(path).exists() else output(path)


def existing(paths: Sequence[PathLike] | PathLike) -> list[Location]:
    """Input files or folders, each once."""
    found = [source(path) for path in several(paths)]
    for location in found:
        if not location.exists():
            raise UserError(f"There is no file or folder {location}.")
    return list(dict.fromkeys(found))


def sources(paths: Sequence[PathLike] | PathLike) -> list[Location]:
    """Input folders, each once."""
    folders = [source(path) for path in several(paths)]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Give a folder of photographs, or a prepared dataset.")
    return list(dict.fromkeys(folders))


def several(values: Any) -> tuple[Any, ...]:
    """An option that repeats, which a Python caller may also give once."""
    return tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (values,)


def runs_folder() -> Location:
    return Location.of(os.environ.get("RETLAB_HOME") or working_folder()) / "runs"


def cache_folder() -> Location:
    if home := os.environ.get("RETLAB_HOME"):
        return Location.of(home) / "cache"
    return Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "retlab"
