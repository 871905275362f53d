"""Finding photographs in a folder, reading one of any format, and storing it with no metadata."""

from __future__ import annotations

import hashlib
import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image

from retlab.data.decoding import Photograph, Unreadable, decode_image, reduced_size, to_rgb
from retlab.data.dicom import read_dicom
from retlab.errors import RetlabError, UserError
from retlab.io.storage import FileEntry, Location, PathLike

ImageLike = PathLike | Image.Image | NDArray[np.uint8]

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pnm", ".gif", ".webp"}
DICOM_SUFFIXES = {".dcm", ".dicom", ".dic"}
# Listed so that they are reported as unreadable, and not passed over in silence.
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".jp2", ".jxl", ".cr2", ".cr3", ".nef", ".arw", ".dng"}
SUFFIXES |= DICOM_SUFFIXES | UNSUPPORTED_SUFFIXES
SYSTEM_FOLDERS = {"__macosx", "@eadir", "$recycle.bin", "system volume information"}
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst)|7z|rar)(\.0*1)?$", re.IGNORECASE)
ARRAY_FILE = re.compile(r"\.(arrow|tfrecords?|h5|hdf5)(-\d+-of-\d+)?$", re.IGNORECASE)
JPEG_QUALITY = 95


def is_hidden(path: str) -> bool:
    return any(part.startswith((".", "~$")) or part.lower() in SYSTEM_FOLDERS for part in path.split("/"))


def find_photographs(folder: Location, files: list[FileEntry]) -> list[FileEntry]:
    """By extension. DICOM files often have none, or end in part of an identifier, and are known by their content."""

    def is_photograph(file: FileEntry) -> bool:
        path = PurePosixPath(file.path.lower())
        if path.suffix in SUFFIXES or file.path.endswith("/"):
            return True
        if (path.suffix and not path.suffix[1:].isdecimal()) or path.name == "dicomdir" or not file.size:
            return False
        try:
            with (folder / file.path).open_for_parts() as stream:
                return is_dicom(stream)
        except UserError:
            return True  # to be reported

    return [file for file in files if not is_hidden(file.path) and is_photograph(file)]


def may_be_dicom(path: str) -> bool:
    return PurePosixPath(path.lower()).suffix not in SUFFIXES - DICOM_SUFFIXES


def is_dicom(file: IO[bytes]) -> bool:
    start = file.read(132)
    file.seek(0)
    return start[128:] == b"DICM"


def read_photograph(
    file: IO[bytes], long_side: int | None = None, pseudonym_key: bytes | None = None, as_mask: bool = False
) -> Photograph:
    if is_dicom(file):
        return read_dicom(file, pseudonym_key)
    return decode_image(file, long_side, as_mask)


def file_fingerprint(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.sha256(file.read()).hexdigest()[:20]


def encode_jpeg(image: Image.Image) -> bytes:
    content = io.BytesIO()
    bare = Image.frombytes("RGB", image.size, image.tobytes())  # Pillow would carry a comment over
    bare.save(content, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4")
    return content.getvalue()


def decode_stored(content: bytes, long_side: int | None = None) -> Image.Image:
    """A photograph from a shard."""
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    if long_side is not None:
        image.draft("RGB", reduced_size(image.size, long_side))
    return image


def as_rgb_image(item: ImageLike) -> Image.Image:
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.ndim not in (2, 3):
            raise UserError(f"An image array must be uint8 [H, W, 3], not {item.dtype} {list(item.shape)}.")
        item = Image.fromarray(item)
    if isinstance(item, Image.Image):
        return to_rgb(item)
    try:
        return read_photograph(io.BytesIO(Location.of(item).read_bytes())).image
    except Unreadable as error:
        raise UserError(f"Can't read {item}: {error}.") from error


def is_archive(name: str) -> bool:
    return bool(ARCHIVE.search(name))


def packed_photographs(folder: Location, files: Sequence[FileEntry]) -> dict[str, str]:
    """The archives and shards whose photographs aren't read, each with what to do. Unpacked ones are passed over."""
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
