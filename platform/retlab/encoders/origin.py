"""What an encoder has seen, by which an evaluation warns of leaks."""

from __future__ import annotations

from dataclasses import dataclass

from retlab.storage import Location


@dataclass(frozen=True)
class Origin:
    datasets: tuple[str, ...] = ()  # layouts or names of public sets in its pre-training
    photographs: Location | None = None  # a run's photographs.parquet
    mlflow_run_id: str | None = None
