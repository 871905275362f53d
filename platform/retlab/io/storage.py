"""Local and s3:// paths behind one class, with writes that are whole or absent."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from retlab.errors import RetlabError, StorageError, UserError, first_line

S3 = "s3://"
PARTIAL_SUFFIX = ".partial"
S3_ATTEMPTS, S3_TIMEOUT_SECONDS = 5, 30
FILE_FAULTS = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)


@dataclass(frozen=True)
class FileEntry:
    """A file in a folder's listing."""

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
            if re.search("[@:]", text.removeprefix(S3).split("/")[0]) or "?" in text:  # a secret may hold a slash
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

    def ancestors(self, count: int) -> list[Location]:
        """So many of the folders above it, the nearest first. None is above a bucket."""
        parts = self.uri.split("/")
        fewest = 1 if self.is_local else 3
        return [Location("/".join(parts[:end]) or "/") for end in range(len(parts) - 1, fewest - 1, -1)][:count]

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
        return self.files_and_links()[0]

    def files_and_links(self) -> tuple[list[FileEntry], dict[str, str]]:
        """`files`, and by path, what became of each link that leads to a folder or in a circle."""
        links: dict[str, str] = {}
        if self.is_local:
            entries = list(_walk(self.uri, "", [os.path.realpath(self.uri)], links)) if self.is_dir() else []
        else:
            with _explained("list", self):
                found = self._s3.get_file_info(pafs.FileSelector(self._key, allow_not_found=True, recursive=True))
            start = len(self._key) + 1
            entries = [FileEntry(info.path[start:], info.size, info.mtime_ns) for info in found if info.is_file]
        return sorted(entries, key=lambda entry: entry.path), links

    def names(self) -> list[str]:
        """Of what is directly in this folder, sorted. An absent folder has none."""
        with _explained("list", self):
            if self.is_local:
                return sorted(os.listdir(self.uri)) if self.is_dir() else []
            found = self._s3.get_file_info(pafs.FileSelector(self._key, allow_not_found=True))
            return sorted(info.base_name for info in found)

    def open(self) -> IO[bytes]:
        """For a decoder. An object is fetched whole first, so that a failing store isn't taken for a damaged file."""
        if self.is_local:
            return open(self.uri, "rb")
        with _explained("read", self, passing=FILE_FAULTS), self._s3.open_input_file(self._key) as file:
            return io.BytesIO(file.read())

    @contextlib.contextmanager
    def open_for_parts(self) -> Iterator[Any]:
        """A seekable file, of which only what is read is fetched."""
        with (
            _explained("read", self),
            open(self.uri, "rb") if self.is_local else self._s3.open_input_file(self._key) as file,
        ):
            yield file

    def read_bytes(self) -> bytes:
        with self.open_for_parts() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        try:
            return json.loads(self.read_bytes())
        except ValueError as error:
            raise UserError(f"{self} is not valid JSON: {first_line(error)}") from error

    def read_table(self, columns: list[str] | None = None) -> pa.Table:
        with self.open_for_parts() as file:
            return pq.ParquetFile(file, pre_buffer=not self.is_local).read(columns, use_threads=False)

    def write_bytes(self, content: bytes) -> None:
        with _explained("write", self):
            if self.is_local:
                _replace(Path(self.uri), content)
            else:
                # S3 shows an object once its stream closes. On this thread, Ctrl-C could close it empty.
                with ThreadPoolExecutor(1) as other_thread:
                    other_thread.submit(self._upload, content).result()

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
        with _explained("delete", self), contextlib.suppress(FileNotFoundError):
            if self.is_dir():
                shutil.rmtree(self.uri) if self.is_local else self._s3.delete_dir(self._key)
            elif self.is_file():
                os.remove(self.uri) if self.is_local else self._s3.delete_file(self._key)

    def remove_partial_files(self) -> None:
        """What killed writers left below this folder. Call it only where nothing else writes."""
        for entry in self.files() if self.is_local else ():
            if _PARTIAL_NAME.fullmatch(entry.path.rpartition("/")[2]):
                (self / entry.path).remove()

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

    def _upload(self, content: bytes) -> None:
        with self._s3.open_output_stream(self._key, compression=None) as stream:
            stream.write(content)

    def _s3_type(self) -> pafs.FileType:
        with _explained("reach", self):
            return self._s3.get_file_info(self._key).type


PathLike = str | os.PathLike | Location
_PARTIAL_NAME = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")


@functools.cache
def _s3_filesystem(bucket: str) -> pafs.FileSystem:
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint and "@" in endpoint:
        raise UserError("AWS_ENDPOINT_URL can't hold credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    return pafs.S3FileSystem(
        endpoint_override=endpoint or None,
        region=region or ("us-east-1" if endpoint else pafs.resolve_s3_region(bucket)),
        retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=S3_ATTEMPTS),
        request_timeout=S3_TIMEOUT_SECONDS,
        allow_delayed_open=True,  # a small object then takes one request, not three
    )


@contextlib.contextmanager
def _explained(action: str, location: Location, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except passing:
        raise
    except FILE_FAULTS as error:
        raise UserError(f"Can't {action} {location}: {error.strerror or first_line(error)}.") from error
    except (OSError, pa.ArrowInvalid) as error:
        failure = f"Can't {action} {location}"
        if cause := _storage_fault(error):
            raise StorageError(f"{failure}: {cause}\nWhat was saved is kept, and the same command goes on.") from error
        raise RetlabError(f"{failure}: {first_line(error)}") from error


def _storage_fault(error: Exception) -> str | None:
    """The cause and the remedy, unless the fault lies in the file's own content."""
    number, detail = getattr(error, "errno", None), first_line(error).partition("AWS Error ")[2]
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "the disk is full. Free some space."
    if "NETWORK_CONNECTION" in detail:
        return f"the object store doesn't answer ({detail}). Check it, and AWS_ENDPOINT_URL."
    if detail:
        return f"the object store refused ({detail}). Check the bucket, its free space and the credentials."
    return f"{os.strerror(number)}." if number else None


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


def _walk(folder: str, prefix: str, roots: list[str], links: dict[str, str]) -> Iterator[FileEntry]:
    """`roots` are the folder that was asked for and those that links have added. No folder is listed twice.

    What can't be entered or found is listed as an empty file.
    """
    try:
        children = sorted(os.scandir(folder), key=lambda child: child.name)
    except FileNotFoundError:  # another job has just removed it
        return
    except PermissionError as error:
        if not prefix:
            raise UserError(f"Can't list {folder}: {error.strerror}.") from error
        yield FileEntry(prefix, 0, 0)
        return
    for child in children:
        path = prefix + child.name
        try:
            status = child.stat()
        except OSError as error:
            if error.errno == errno.ELOOP:
                links[path] = "not followed: the link leads in a circle"
            elif os.path.lexists(child.path):  # otherwise another job's, which has just been renamed
                yield FileEntry(path, 0, 0)
            continue
        if stat.S_ISREG(status.st_mode):
            yield FileEntry(path, status.st_size, status.st_mtime_ns)
        elif stat.S_ISDIR(status.st_mode):
            if child.is_symlink():
                if "/." in f"/{path}":
                    continue
                target = Location.of(child.path)
                if any(target.holds(Location(root)) for root in roots):
                    links[path] = f"not followed: the link leads to {target}, which is or holds a folder already read"
                    continue
                # Hidden folders aren't read for their own sake, so a link is the only way into one.
                if any(Location(root).holds(target) and "/." not in target.uri.removeprefix(root) for root in roots):
                    links[path] = f"not followed: the link leads to {target}, which is read in its own place"
                    continue
                links[path] = f"followed: the link brings in {target}"
                roots.append(target.uri)
            yield from _walk(child.path, f"{path}/", roots, links)
