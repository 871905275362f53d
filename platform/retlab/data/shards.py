"""Parquet shards of reduced photographs: writing one from source files, and reading chosen rows."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from retlab.config.settings import PrepareSettings
from retlab.data.photographs import Unreadable, encode_jpeg, read_photograph, reduced_size
from retlab.data.problems import Problem
from retlab.records import fingerprint
from retlab.storage import Location

ROWS_PER_GROUP = 8  # a row group is the least that can be fetched
MAX_ROWS_PER_SHARD = 256
REMOTE_READ_THREADS = 16

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.binary()),
        ("fingerprint", pa.string()),  # of the stored image
        ("file_fingerprint", pa.string()),  # of the source file
        ("width", pa.int32()),  # of the source
        ("height", pa.int32()),
    ]
)
DESCRIPTION = [name for name in SCHEMA.names if name != "image"]


@dataclass(frozen=True)
class ShardJob:
    """All that one task needs to write one shard."""

    source: Location
    dataset: Location
    number: int
    paths: list[str]
    settings: PrepareSettings


def photograph_id(path: str) -> str:
    return fingerprint(path)


def shard_file(dataset: Location, number: int) -> Location:
    return dataset / f"shards/{number:05d}.parquet"


def deal_into_shards(paths: Sequence[str]) -> list[list[str]]:
    """In the order of their ids, which is random, so that no row group follows a class or a patient."""
    shuffled = sorted(paths, key=photograph_id)
    size = min(MAX_ROWS_PER_SHARD, ROWS_PER_GROUP * (1 + len(paths) // (16 * ROWS_PER_GROUP)))
    return [shuffled[start : start + size] for start in range(0, len(shuffled), size)]


def write_shard(job: ShardJob) -> None:
    rows, problems = [], []
    for path in job.paths:
        try:
            rows.append(_row(job, path))
        except Unreadable as error:
            problems.append((photograph_id(path), "unreadable", str(error)))
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            reason = "a folder that can't be entered" if path.endswith("/") else error.strerror or "can't be opened"
            problems.append((photograph_id(path), "unreadable", reason))
    table = pa.Table.from_pylist(rows, SCHEMA.with_metadata({"problems": json.dumps(problems)}))
    shard_file(job.dataset, job.number).write_table(
        table, row_group_size=ROWS_PER_GROUP, compression="none", use_dictionary=False, write_statistics=False
    )


def describe_shard(job: ShardJob) -> tuple[pa.Table, list[Problem]]:
    """A written shard's rows without their pixels, with their paths and places, and its problems."""
    table = shard_file(job.dataset, job.number).read_table(DESCRIPTION)
    paths = {photograph_id(path): path for path in job.paths}
    problems = [Problem(paths[id_], *rest) for id_, *rest in json.loads(table.schema.metadata[b"problems"])]
    table = table.add_column(
        1, "path", pa.array([printable(paths[id_]) for id_ in table["id"].to_pylist()], pa.string())
    )
    table = table.append_column("shard", pa.array([job.number] * len(table), pa.int32()))
    return table.append_column("row", pa.array(range(len(table)), pa.int32())).replace_schema_metadata(), problems


def printable(path: str) -> str:
    """A file name whose bytes aren't UTF-8, with those bytes as escapes."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_rows(places: Sequence[tuple[Location, int]], column: str = "image") -> list[Any]:
    """The cells at (shard, row), in the order asked. Only the row groups that hold them are fetched."""

    def read_from(shard: Location, rows: list[int]) -> dict[tuple[Location, int], Any]:
        cells = {}
        with shard.open() as file:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for group, members in itertools.groupby(rows, lambda row: row // ROWS_PER_GROUP):
                values = parquet.read_row_group(group, [column], use_threads=False)[column]
                cells |= {(shard, row): values[row % ROWS_PER_GROUP].as_py() for row in members}
        return cells

    wanted: dict[Location, list[int]] = {}
    for shard, row in sorted(places, key=lambda place: place[1]):
        wanted.setdefault(shard, []).append(row)
    with ThreadPoolExecutor(1 if all(shard.is_local for shard in wanted) else REMOTE_READ_THREADS) as pool:
        found = {place: cell for cells in pool.map(read_from, wanted, wanted.values()) for place, cell in cells.items()}
    return [found[place] for place in places]


def _row(job: ShardJob, path: str) -> dict[str, Any]:
    with (job.source / path).open() as file:
        photograph = read_photograph(file, job.settings.long_side)
    with (job.source / path).open() as file:
        digest = hashlib.sha256()
        while block := file.read(2**20):
            digest.update(block)
    size = reduced_size(photograph.size, job.settings.long_side)
    content = encode_jpeg(photograph.image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3))
    return {
        "id": photograph_id(path),
        "image": content,
        "fingerprint": fingerprint(content),
        "file_fingerprint": digest.hexdigest()[:20],
        "width": photograph.size[0],
        "height": photograph.size[1],
    }
