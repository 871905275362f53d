"""Parquet shards of reduced photographs: writing one from source files, and reading chosen rows."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from retlab.config.common import PrepareSettings
from retlab.data.copies import signature
from retlab.data.decoding import Photograph, Unreadable, reduced_size
from retlab.data.field_of_view import WHOLE_FRAME, Box, FieldOfView, find_field, in_pixels
from retlab.data.masks.pairing import is_mask
from retlab.data.masks.reading import Legends, PhotographMasks
from retlab.data.photographs import decode_stored, encode_jpeg, file_fingerprint, read_photograph
from retlab.data.problems import Problem
from retlab.data.quality import Quality, measure_quality
from retlab.io.records import fingerprint
from retlab.io.storage import FILE_FAULTS, Location

ROWS_PER_GROUP = 8  # a row group is the least that can be fetched
MAX_ROWS_PER_SHARD = 256
REMOTE_READ_THREADS = 16

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("image", pa.binary()),  # JPEG
        ("mask", pa.binary()),  # PNG
        ("large_image", pa.binary()),  # for segmentation, of a photograph with masks. Older shards lack these two
        ("class_masks", pa.map_(pa.string(), pa.binary())),  # PNGs of that size
        ("signature", pa.binary()),
        ("fingerprint", pa.string()),  # of the stored image
        ("file_fingerprint", pa.string()),  # of the source file
        ("patient", pa.string()),  # this and the eye from DICOM
        ("eye", pa.string()),
        ("width", pa.int32()),  # of the source
        ("height", pa.int32()),
        ("border", pa.list_(pa.float32())),  # of the stored image: the field's box and area, and the surround's RGB
        ("blank", pa.bool_()),
        ("has_mask", pa.bool_()),
        ("quality", pa.list_(pa.float64())),  # the fields of `Quality`
    ]
)
DESCRIPTION = [name for name in SCHEMA.names if name not in ("image", "mask", "large_image", "class_masks")]
LARGE_SIDE = 1280  # vessels and microaneurysms are lost at the usual size
BLANK_LEVEL, BLANK_RANGE = 16, 6  # grey levels
Found = TypeVar("Found")


@dataclass(frozen=True)
class ShardJob:
    """All that one task needs to write one shard."""

    source: Location
    dataset: Location
    number: int
    paths: list[str]
    settings: PrepareSettings
    masks: Legends
    pseudonym_key: bytes | None = field(repr=False)


class ShardContents(NamedTuple):
    """A written shard, without its pixels."""

    rows: pa.Table  # with their paths and places
    problems: list[Problem]
    quality: dict[str, Quality]  # by id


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
    rows = []
    problems: list[tuple[str, str, str]] = []  # by id, since a path may hold a name
    for path in job.paths:
        try:
            rows.append(_row(job, path, problems))
        except Unreadable as error:
            problems.append((photograph_id(path), "unreadable", str(error)))
        except FILE_FAULTS as error:
            reason = "a folder that can't be entered" if path.endswith("/") else error.strerror or "can't be opened"
            problems.append((photograph_id(path), "unreadable", reason))
    table = pa.Table.from_pylist(rows, SCHEMA.with_metadata({"problems": json.dumps(problems)}))
    shard_file(job.dataset, job.number).write_table(
        table, row_group_size=ROWS_PER_GROUP, compression="none", use_dictionary=False, write_statistics=False
    )


def describe_shard(job: ShardJob) -> ShardContents:
    file = shard_file(job.dataset, job.number)
    table = file.read_table(DESCRIPTION)
    metadata, ids = table.schema.metadata, table["id"].to_pylist()
    paths = {photograph_id(path): printable(path) for path in job.paths}
    problems = [Problem(paths[id_], kind, detail) for id_, kind, detail in json.loads(metadata[b"problems"])]
    if "quality" not in table.column_names:  # an earlier release began this dataset
        images = file.read_table(["image"])["image"].to_pylist()
        table = table.append_column("quality", pa.array(list(map(_quality, images)), pa.list_(pa.float64())))
    quality = {id_: Quality(*measured) for id_, measured in zip(ids, table["quality"].to_pylist(), strict=True)}
    table = table.drop_columns("quality")
    table = table.add_column(1, "path", pa.array([paths[id_] for id_ in ids], pa.string()))
    table = table.append_column("shard", pa.array([job.number] * len(table), pa.int32()))
    table = table.append_column("row", pa.array(range(len(table)), pa.int32()))
    return ShardContents(table.replace_schema_metadata(), problems, quality)


def printable(path: str) -> str:
    """A file name whose bytes aren't UTF-8, with those bytes as escapes."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_rows(places: Sequence[tuple[Location, int]], column: str = "image") -> list[Any]:
    """The cells at (shard, row), in the order asked. Only the row groups that hold them are fetched."""

    def read_from(shard: Location) -> dict[tuple[Location, int], Any]:
        cells: dict[tuple[Location, int], Any] = {}
        with shard.open_for_parts() as file:
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for group, members in itertools.groupby(wanted[shard], lambda row: row // ROWS_PER_GROUP):
                table = parquet.read_row_group(group, [column], use_threads=False)
                values = table[column] if column in table.column_names else pa.nulls(ROWS_PER_GROUP)
                cells |= {(shard, row): values[row % ROWS_PER_GROUP].as_py() for row in members}
        return cells

    wanted: dict[Location, list[int]] = {}
    for shard, row in sorted(places, key=lambda place: place[1]):
        wanted.setdefault(shard, []).append(row)
    by_shard = for_each_shard(read_from, wanted, all(shard.is_local for shard in wanted))
    found = {place: cell for cells in by_shard for place, cell in cells.items()}
    return [found[place] for place in places]


def for_each_shard(read: Callable[[Any], Found], shards: Iterable[Any], local: bool) -> list[Found]:
    """An object store answers each request late, and many at once."""
    if local:
        return list(map(read, shards))
    with ThreadPoolExecutor(REMOTE_READ_THREADS) as pool:
        return list(pool.map(read, shards))


def _row(job: ShardJob, path: str, problems: list[tuple[str, str, str]]) -> dict[str, Any]:
    with (job.source / path).open() as file:
        photograph, image, crop = reduce_photograph(file, job.settings, job.pseudonym_key)
        source_fingerprint = file_fingerprint(file)
    if is_mask(photograph.image):
        problems.append((photograph_id(path), "mask", "it looks like a mask. It is kept, so move it away if it is one"))
    if crop and not crop.was_found:
        problems.append((photograph_id(path), "uncropped", "no round field on a plain surround was found to crop to"))
    masks = {}
    if path in job.masks:
        try:
            masks = _masks(job, path, PhotographMasks(job.masks[path], photograph), _box(crop), image.size)
        except (Unreadable, *FILE_FAULTS) as error:
            problems.append((photograph_id(path), "bad-mask", f"its mask is left out: {error}"))
    content, field_of_view = encode_jpeg(image), find_field(image)
    darkest, brightest = np.quantile(np.asarray(image)[::4, ::4], [0.01, 0.99], axis=(0, 1))
    return {
        "id": photograph_id(path),
        "image": content,
        **masks,
        "signature": signature(image, field_of_view.box),
        "fingerprint": fingerprint(content),
        "file_fingerprint": source_fingerprint,
        "patient": photograph.patient,
        "eye": photograph.eye,
        "width": photograph.size[0],
        "height": photograph.size[1],
        "border": [*field_of_view.box, field_of_view.area, *field_of_view.surround],
        "blank": bool(brightest.max() < BLANK_LEVEL or (brightest - darkest).max() < BLANK_RANGE),
        "has_mask": bool(masks),
        "quality": _quality(content),
    }


def _quality(stored: bytes) -> list[float]:
    """Of the stored JPEG, and not of the image before it, so that `fit` and `predict` measure the same."""
    return list(map(float, astuple(measure_quality(decode_stored(stored)))))


def _masks(job: ShardJob, path: str, masks: PhotographMasks, box: Box, size: tuple[int, int]) -> dict[str, Any]:
    if not masks.has_findings:
        return {}
    larger = job.settings.model_copy(update={"long_side": max(LARGE_SIDE, job.settings.long_side)})
    with (job.source / path).open() as file:
        _, large, crop = reduce_photograph(file, larger, job.pseudonym_key)
    return {
        "mask": masks.joined(box, size),
        "large_image": encode_jpeg(large),
        "class_masks": masks.by_class(_box(crop), large.size),
    }


def _box(crop: FieldOfView | None) -> Box:
    return crop.box if crop else WHOLE_FRAME


def reduce_photograph(
    file: IO[bytes], settings: PrepareSettings, pseudonym_key: bytes | None = None
) -> tuple[Photograph, Image.Image, FieldOfView | None]:
    """The decoded photograph, the image to store, and the field that it was cropped to."""
    photograph = read_photograph(file, settings.long_side, pseudonym_key)
    crop = find_field(photograph.image) if settings.crop_to_field else None
    box = _box(crop)
    left, top, right, bottom = in_pixels(box, photograph.size)
    size = reduced_size((round(right - left), round(bottom - top)), settings.long_side)
    needed = math.ceil(max(photograph.size) * max(size) / max(right - left, bottom - top))
    if max(photograph.image.size) + 1 < min(needed, max(photograph.size)):  # the crop needs a larger decoding
        file.seek(0)
        photograph = read_photograph(file, needed, pseudonym_key)
    image = photograph.image
    return photograph, image.resize(size, Image.Resampling.BICUBIC, in_pixels(box, image.size), reducing_gap=3), crop
