"""The papers' tables, from `published.yaml`, and what retlab must measure to fill them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from importlib import resources
from statistics import fmean
from typing import NamedTuple

import yaml

from retlab.analysis.encoder_analysis import Row
from retlab.replication.arms import PAPER_ARMS

OVERHEAD = "overhead"  # stands for an encoder in table 12


class Measurement(NamedTuple):
    """One row of an evaluation's `results.csv`."""

    dataset: str  # also its layout, and its folder's name
    task: str
    protocol: str
    metric: str
    budget: str


class PublishedCell(NamedTuple):
    """One figure of a paper's table, and the measurements whose mean it is."""

    table: str
    encoder: str
    column: str
    value: float
    measurements: list[Measurement]
    row: str  # its name, where that isn't the encoder's
    minus: str | None  # the encoder whose figure is subtracted


def _read_cells() -> Iterator[PublishedCell]:
    for table in yaml.safe_load((resources.files(__package__) / "published.yaml").read_bytes()):
        for row, values in table["rows"].items():
            for (column, own), value in zip(table["columns"].items(), values, strict=True):
                defaults = {"budget": "1", "protocol": row, "encoder": table.get("renamed", {}).get(row, row)}
                about = defaults | table | own
                how = about["protocol"], about["metric"], about["budget"]
                measurements = [Measurement._make([*task.split("/"), *how]) for task in about["tasks"]]
                yield PublishedCell(
                    table["title"], about["encoder"], column, value, measurements, row, own.get("minus")
                )


CELLS = tuple(_read_cells())
ENCODERS = tuple(dict.fromkeys(cell.encoder for cell in CELLS if cell.encoder not in (*PAPER_ARMS, OVERHEAD)))
DATA_SETS = tuple(dict.fromkeys(part.dataset for cell in CELLS for part in cell.measurements if part.dataset))


def measurements_of(encoder: str) -> list[Measurement]:
    return list(dict.fromkeys(part for cell in CELLS if cell.encoder == encoder for part in cell.measurements))


def side_by_side(measured: Mapping[str, Mapping[Measurement, float]]) -> Iterator[Row]:
    """A row for each published figure. retlab's is None unless every part of it was measured."""

    def mean(encoder: str, parts: list[Measurement]) -> float:
        return fmean(measured.get(encoder, {}).get(part, math.nan) for part in parts)

    for table, encoder, column, value, parts, row, minus in CELLS:
        ours = mean(encoder, parts) - (mean(minus, parts) if minus else 0)
        yield {
            "table": table,
            "encoder": row,
            "column": column,
            "published": value,
            "retlab": None if math.isnan(ours) else ours,
        }
