"""Local and s3:// paths behind one class, with writes that are whole or absent."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from retlab.errors import RetlabError, UserError, first_line

S3 = "s3://"
PARTIAL_SUFFIX = ".partial"


@dataclass(frozen=True)
class FileEntry:
    path: str  # relative, with forward slashes
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Location:
    """An absolute local path or an s3:// URI. Build one from user input with `Location.of`."""

    uri: str

    @classmethod
    def of(cls, path: PathLike) -> Location:
        if isinstance(path, Location):
            return path
        text = os.fspath(path)
        if text.startswith(S3):
            if "@" in text.removeprefix(S3).split("/")[0] or "?" in text:
                raise UserError(
                    "An s3:// path can't hold credentials or options. "
                    "Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL instead."
                )
            return cls(text.rstrip("/"))
        if "://" in text:
            raise UserError(f"{text.split('://')[0]}:// paths aren't supported. Use a local path or s3://.")
        return cls(os.path.realpath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.uri.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rsplit("/", 1)[-1]

    @property
    def parent(self) -> Location:
        return Location(self.uri.rsplit("/", 1)[0] or "/")

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith(S3)

    def holds(self, other: Location) -> bool:
        return (other.uri + "/").startswith(self.uri.rstrip("/") + "/")

    def is_file(self) -> bool:
        return os.path.isfile(self.uri) if self.is_local else self._s3_type() == pafs.FileType.File

    def is_dir(self) -> bool:
        return os.path.isdir(self.uri) if self.is_local else self._s3_type() == pafs.FileType.Directory

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def files(self) -> list[FileEntry]:
        """Every file below this folder, sorted by path. An absent folder has none."""
        if self.is_local:
            entries = list(_walk(self.uri))
        else:
            with _explained("list", self):
                found = self._s3.get_file_info(pafs.FileSelector(self._key, allow_not_found=True, recursive=True))
            start = len(self._key) + 1
            entries = [FileEntry(info.path[start:], info.size, info.mtime_ns) for info in found if info.is_file]
        return sorted(entries, key=lambda entry: entry.path)

    def open(self) -> Any:
        """A seekable binary file."""
        return open(self.uri, "rb") if self.is_local else self._s3.open_input_file(self._key)

    def read_bytes(self) -> bytes:
        with _explained("read", self), self.open() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise UserError(f"{self} is not valid JSON: {first_line(error)}") from error

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with _explained("read", self), self.open() as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)

    def write_bytes(self, content: bytes) -> None:
        with _explained("write", self):
            if self.is_local:
                _replace(Path(self.uri), content)
            else:
                with self._s3.open_output_stream(self._key, compression=None) as stream:
                    stream.write(content)  # S3 shows an object only once its upload is complete

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode(errors="backslashreplace"))

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write_text(json.dumps(value, indent=indent) + "\n")

    def write_table(self, table: pa.Table, **parquet_options: Any) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, **parquet_options)
        self.write_bytes(buffer.getvalue().to_pybytes())

    def copy_to(self, target: Location) -> None:
        """On one disk it is a hard link, which takes no space. retlab replaces files, and never writes into one."""
        if self.is_local and target.is_local:
            with contextlib.suppress(OSError):
                Path(target.uri).parent.mkdir(parents=True, exist_ok=True)
                os.link(self.uri, target.uri)
                return
        target.write_bytes(self.read_bytes())

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        if self.is_dir():
            shutil.rmtree(self.uri) if self.is_local else self._s3.delete_dir(self._key)
        elif self.is_file():
            os.remove(self.uri) if self.is_local else self._s3.delete_file(self._key)

    @contextlib.contextmanager
    def local_copy(self) -> Iterator[Path]:
        """This file or folder on the local disk, for libraries that need a real path."""
        if self.is_local:
            yield Path(self.uri)
            return
        with tempfile.TemporaryDirectory() as scratch:
            copy = Location(scratch) / self.name
            if self.is_file():
                copy.write_bytes(self.read_bytes())
            for entry in self.files() if self.is_dir() else ():
                (copy / entry.path).write_bytes((self / entry.path).read_bytes())
            yield Path(copy.uri)

    def arrow_path(self) -> tuple[pafs.FileSystem, str]:
        return (pafs.LocalFileSystem(), self.uri) if self.is_local else (self._s3, self._key)

    @property
    def _key(self) -> str:
        return self.uri.removeprefix(S3)

    @property
    def _s3(self) -> pafs.FileSystem:
        return _s3_filesystem(self._key.split("/")[0])

    def _s3_type(self) -> pafs.FileType:
        with _explained("reach", self):
            return self._s3.get_file_info(self._key).type


PathLike = str | os.PathLike | Location


@functools.cache
def _s3_filesystem(bucket: str) -> pafs.FileSystem:
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:
        return pafs.S3FileSystem(endpoint_override=endpoint, region=region or "us-east-1")
    return pafs.S3FileSystem(region=region or pafs.resolve_s3_region(bucket))


@contextlib.contextmanager
def _explained(action: str, location: Location) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError) as error:
        raise UserError(f"Can't {action} {location}: {error.strerror or first_line(error)}.") from error
    except (OSError, pa.ArrowInvalid) as error:
        raise RetlabError(f"Can't {action} {location}: {first_line(error)}") from error


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _walk(folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[FileEntry]:
    """Follows links, except into a folder above. What can't be entered or found is listed as an empty file."""
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(folder):
        return
    try:
        children = list(os.scandir(folder))
    except PermissionError as error:
        if not prefix:
            raise UserError(f"Can't list {folder}: {error.strerror}.") from error
        yield FileEntry(prefix, 0, 0)
        return
    for child in children:
        if child.is_dir():
            yield from _walk(child.path, f"{prefix}{child.name}/", (*above, real))
        elif child.is_file():
            status = child.stat()
            yield FileEntry(prefix + child.name, status.st_size, status.st_mtime_ns)
        elif child.is_symlink() and not os.path.exists(child.path):
            yield FileEntry(prefix + child.name, 0, 0)
