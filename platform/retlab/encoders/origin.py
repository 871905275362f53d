"""Where an encoder came from, and what it has seen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from retlab.data.provenance import Provenance
from retlab.io.storage import Location


@dataclass(frozen=True)
class Origin:
    """Where an encoder came from."""

    provenance: Provenance = Provenance()
    run: Location | None = None  # that made it
    mlflow_run_id: str | None = None
    loaded_as: dict[str, Any] | None = None  # the arguments with which `load_encoder` gives it again
    code: str = ""  # a digest of the user's file that defines it
    outline: str = ""  # of its modules when it was loaded, which shows whether the user has altered them since
    is_traced: bool = False  # whether only running it tells what it computes
