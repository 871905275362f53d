"""The photographs that a model is asked about: files, or the rows of a prepared dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from retlab.data.dataset import Dataset
from retlab.data.decoding import Unreadable
from retlab.data.photographs import decode_stored, find_photographs
from retlab.data.shards import printable, read_rows, shard_file
from retlab.errors import UserError
from retlab.io.records import read_record
from retlab.io.storage import FILE_FAULTS, Location
from retlab.models.model import Model


@dataclass(frozen=True, slots=True)
class Asked:
    """One photograph to predict."""

    path: str  # as it is shown
    file: Location
    row: int | None = None  # in a shard

    def read(self, model: Model) -> Image.Image:
        if self.row is not None:
            return decode_stored(read_rows([(self.file, self.row)])[0])
        try:
            with self.file.open() as file:
                return model.as_stored(file)
        except FILE_FAULTS as error:
            raise Unreadable(error.strerror or "can't be opened") from error


def photographs_in(sources: Sequence[Location], model: Model, warn: Callable[[str], None]) -> list[Asked]:
    """Paths are relative to a single folder, and whole if there are several sources."""
    asked = []
    for source in sources:
        prefix = f"{source}/" if len(sources) > 1 else ""
        if source.is_file():
            asked.append(Asked(printable(str(source) if prefix else source.name), source))
        elif not source.is_dir():
            raise UserError(f"There is no file or folder {source}.")
        elif read_record(source):
            dataset = Dataset.open(source)
            if dataset.record.inputs["settings"]["crop_to_field"] != model.about["prepare"]["crop_to_field"]:
                raise UserError(f"{source} and the model's data differ in crop_to_field. Give the original files.")
            places = dataset.manifest.select(["path", "shard", "row"]).sort_by("path").to_pylist()
            asked += [Asked(prefix + one["path"], shard_file(source, one["shard"]), one["row"]) for one in places]
        else:
            files, links = source.files_and_links()
            for path, fate in links.items():
                warn(f"{source / path} is {fate}.")
            if not (found := find_photographs(source, files)):
                raise UserError(f"There are no photographs in {source}.")
            asked += [Asked(printable(prefix + entry.path), source / entry.path) for entry in found]
    if not asked:
        raise UserError("Give at least one photograph, folder or dataset.")
    return asked
