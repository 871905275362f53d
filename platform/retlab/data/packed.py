"""Photographs that lie inside archives or Parquet shards, where retlab doesn't read them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from retlab.data.photographs import SUFFIXES, is_hidden
from retlab.errors import RetlabError
from retlab.io.storage import FileEntry, Location

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst)|7z|rar)(\.0*1)?$", re.IGNORECASE)
ARRAY_FILE = re.compile(r"\.(arrow|tfrecords?|h5|hdf5)(-\d+-of-\d+)?$", re.IGNORECASE)


def is_archive(name: str) -> bool:
    return bool(ARCHIVE.search(name))


def packed_photographs(folder: Location, files: Sequence[FileEntry]) -> dict[str, str]:
    """By path, what each such file is and what to do. An archive that has been unpacked here is passed over."""
    loose = {(PurePosixPath(file.path).name, file.size) for file in files}
    has_photographs = any(_is_photograph(file.path) for file in files)
    found = {}
    for path in (file.path for file in files if not is_hidden(file.path)):
        if path.lower().endswith(".parquet") and (column := _image_column(folder / path)):
            found[path] = f"a Parquet shard with photographs in its column '{column}'. Save those as files"
        elif ARRAY_FILE.search(path) and not has_photographs:
            found[path] = "a file of arrays. If it holds photographs, save those as files"
        elif is_archive(path) and (members := _zip_members(folder / path)) is None:
            found[path] = "an archive, which isn't read. If it holds further photographs, unpack it"
        elif is_archive(path) and members and members - loose:
            found[path] = f"an archive with {len(members - loose)} photographs that aren't in the folder. Unpack it"
    return found


def _is_photograph(path: str) -> bool:
    return PurePosixPath(path.lower()).suffix in SUFFIXES and not is_hidden(path)


def _zip_members(file: Location) -> set[tuple[str, int]] | None:
    """The names and sizes of its photographs. Other archives would have to be read whole to be listed."""
    try:
        with file.open_for_parts() as stream, zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if _is_photograph(member.filename)]
    except (zipfile.BadZipFile, RetlabError):
        return None
    return {(PurePosixPath(member.filename).name, member.file_size) for member in members}


def _image_column(file: Location) -> str | None:
    """Hugging Face keeps a photograph as a structure of `bytes` and `path`."""
    try:
        with file.open_for_parts() as stream:
            schema = pq.ParquetFile(stream).schema_arrow
    except RetlabError:
        return None  # it is reported as a table
    for column in schema:
        parts = list(column.type) if pa.types.is_struct(column.type) else [column]
        is_binary = any(part.type in (pa.binary(), pa.large_binary()) for part in parts)
        if is_binary and re.search("image|img|photo|jpe?g|png", column.name, re.IGNORECASE):
            return str(column.name)
    return None
