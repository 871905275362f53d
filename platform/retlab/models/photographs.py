"""The photographs that a model is asked about: files, or the rows of a prepared dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from retlab.data.dataset import Dataset
from retlab.data.decoding import Unreadable
from retlab.data.labels.names import EYES, spelling_of
from retlab.data.labels.patients import patients_in_names
from retlab.data.photographs import decode_stored, encode_jpeg, find_photographs
from retlab.data.shards import printable, read_rows, reduce_photograph, shard_file
from retlab.errors import UserError
from retlab.io.records import read_record
from retlab.io.storage import FILE_FAULTS, Location
from retlab.models.manifest import Manifest, SegmenterManifest


@dataclass(frozen=True, slots=True)
class InputPhotograph:
    """Where one photograph is, and whose it is, if that is known."""

    path: str  # as it is shown
    file: Location  # its own, or a dataset's shard
    row: int | None = None  # in the shard
    size: tuple[int, int] = (0, 0)  # the width and height of the file that the shard's row was made from
    patient: str | None = None
    eye: str | None = None
    visit: str | None = None

    def read(self, manifest: Manifest) -> tuple[Image.Image, tuple[int, int]]:
        """The image, reduced and compressed as the model's training photographs were, and its original size."""
        try:
            if self.row is not None:
                place = [(self.file, self.row)]
                large = read_rows(place, "large_image")[0] if isinstance(manifest, SegmenterManifest) else None
                return decode_stored(large or read_rows(place)[0]), self.size
            with self.file.open() as file:
                original, reduced, _ = reduce_photograph(file, manifest.reduction)
            return decode_stored(encode_jpeg(reduced)), original.size
        except FILE_FAULTS as error:
            raise Unreadable(error.strerror or "can't be opened") from error


def photographs_in(
    sources: Sequence[Location], manifest: Manifest, warn: Callable[[str], None]
) -> list[InputPhotograph]:
    """Paths are relative to a single folder, and whole if there are several sources."""
    photographs = []
    for source in sources:
        prefix = f"{source}/" if len(sources) > 1 else ""
        if source.is_file():
            photographs.append(InputPhotograph(printable(str(source) if prefix else source.name), source))
        elif not source.is_dir():
            raise UserError(f"There is no file or folder {source}.")
        elif read_record(source):
            photographs += _in_dataset(Dataset.open(source), prefix, manifest)
        else:
            photographs += _in_folder(source, prefix, warn)
    if not photographs:
        raise UserError("Give at least one photograph, folder or dataset.")
    are_all_files = all(photograph.row is None for photograph in photographs)
    return _with_patients_from_names(photographs) if are_all_files else photographs


def _in_folder(folder: Location, prefix: str, warn: Callable[[str], None]) -> list[InputPhotograph]:
    files, links = folder.files_and_links()
    for path, fate in links.items():
        warn(f"{folder / path} is {fate}.")
    if not (found := find_photographs(folder, files)):
        raise UserError(f"There are no photographs in {folder}.")
    return [InputPhotograph(printable(prefix + entry.path), folder / entry.path) for entry in found]


def _in_dataset(dataset: Dataset, prefix: str, manifest: Manifest) -> list[InputPhotograph]:
    if dataset.record.inputs["settings"]["crop_to_field"] != manifest.reduction.crop_to_field:
        raise UserError(f"{dataset.folder} and the model's input differ in crop_to_field. Give the original files.")
    origin = f" in {dataset.folder}" if prefix else ""  # two datasets may number their patients alike
    entries = dataset.manifest.select(["path", "shard", "row", "width", "height", "patient", "eye"]).to_pylist()
    photographs = [
        InputPhotograph(
            path=prefix + entry["path"],
            file=shard_file(dataset.folder, entry["shard"]),
            row=entry["row"],
            size=(entry["width"], entry["height"]),
            patient=entry["patient"] and entry["patient"] + origin,
            eye=entry["eye"],
            visit=visit,
        )
        for entry, visit in zip(entries, dataset.visits, strict=True)
    ]
    return sorted(photographs, key=lambda photograph: photograph.path)


def _with_patients_from_names(photographs: list[InputPhotograph]) -> list[InputPhotograph]:
    """As in `prepare`: only if every file is named by an ID and an eye, as `10_left.jpg` is."""
    named = patients_in_names([photograph.path for photograph in photographs], None, [])
    if len(named) < len(photographs):
        return photographs
    spellings = {spelling_of(fields["patient"]): fields["patient"] for fields in named.values()}
    return [
        replace(photograph, patient=spellings[spelling_of(fields["patient"])], eye=EYES[fields["eye"].casefold()])
        for photograph, fields in zip(photographs, named.values(), strict=True)
    ]
