"""`retlab similar`: the most alike photographs of other patients, with their labels."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from retlab.cluster.actors import FASTER_THAN_AN_ACTOR, device_without_ray, map_rows
from retlab.cluster.connection import Cluster
from retlab.cluster.shared_storage import require_shared
from retlab.config.common import PrepareSettings
from retlab.config.evaluation import SimilarSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.copies import as_signatures, copy_pairs, signature
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.decoding import Unreadable
from retlab.data.dicom import may_be_one_patient, pseudonym_key
from retlab.data.field_of_view import find_field
from retlab.data.labels.patients import spelling_of
from retlab.data.photographs import decode_stored, encode_jpeg, find_photographs, may_be_dicom
from retlab.data.read_plan import Indices
from retlab.data.shards import printable, read_rows, reduce_photograph, shard_file
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError
from retlab.evaluation.neighbours import Neighbours
from retlab.io import workspace
from retlab.io.records import existing_record, fingerprint, read_record
from retlab.io.storage import FILE_FAULTS, Location, PathLike
from retlab.reports.similar_report import ON_THE_PAGE, labels_of, similar_report, thumbnail
from retlab.reports.spreadsheet import write_rows
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike, as_encoder, features_of
from retlab.workflows.jobs import Job, Summary, run_job

Query = dict[str, Any]


@dataclass(frozen=True)
class SimilarResult:
    """The folder with the page and the table."""

    out: str
    photographs: int  # with the unreadable ones
    unreadable: int

    def __str__(self) -> str:
        lines = [f"Searched for {self.photographs} photograph{'s' * (self.photographs > 1)}."]
        lines += [f"  {self.unreadable} unreadable: the column `problem` says why."] * bool(self.unreadable)
        return "\n".join([*lines, f"Page:  {self.out}/report.html", f"Table: {self.out}/similar.csv"])


def similar(
    photos: Sequence[PathLike] | PathLike,
    data: PathLike,
    encoder: EncoderLike,
    out: PathLike,
    *,
    overrides: Overrides = None,
) -> SimilarResult:
    """`photos` are files, or folders of them. `data` is searched."""
    settings, asked, searched = (
        resolve(SimilarSettings, overrides),
        [*map(workspace.source, workspace.several(photos))],
        workspace.sources(data),
    )
    if len(searched) != 1:
        raise UserError(f"similar searches one folder or dataset, and was given {len(searched)}.")
    files, options = _files(asked), settings.features
    folder = workspace.output(out, outside=[*asked, *searched])
    inputs = {"settings": settings.recorded({"features": {"device"}, "cluster": True})}
    inputs |= {"photographs": {"count": len(files), "fingerprint": fingerprint([_digest(file) for file in files])}}
    earlier, model = existing_record(folder, "similar", inputs), as_encoder(encoder, options)

    def work(job: Job) -> Summary:
        features = features_of(cluster, model, Corpus.of([dataset]), options.device, options.precision)
        space = model.project if options.projected else np.asarray
        neighbours, readable = Neighbours(space(features)), [query for query in queries if "problem" not in query]
        blocks = neighbours.similarities(space(np.stack([query["features"] for query in readable])))
        similarities = (row for block in blocks for row in block)
        for query, own, alike in zip(readable, _own_rows(dataset, readable), similarities, strict=True):
            others = np.flatnonzero(~np.isin(dataset.units, dataset.units[own]))
            nearest = others[np.argsort(-alike[others], kind="stable")[: settings.neighbours]]
            query |= {"own": own, "nearest": dict(zip(nearest.tolist(), alike[nearest].tolist(), strict=True))}
        write_rows(folder / "similar.csv", [row for query in queries for row in _rows(dataset, query)])
        (folder / "report.html").write_text(similar_report(dataset, model.name, queries))
        return {"photographs": len(queries), "unreadable": len(queries) - len(readable)}

    with Cluster(settings=settings.cluster) as cluster:
        dataset = open_data(cluster, searched[0], settings.prepare, earlier)
        if not device_without_ray(options.device, len(files), FASTER_THAN_AN_ACTOR):
            require_shared(cluster, asked)
        key = pseudonym_key() if any(may_be_dicom(file.name) for file in files) else None
        stored_as = PrepareSettings(**dataset.record.inputs["settings"])
        read = functools.partial(_read, model.image_side(), files, stored_as, key, settings)
        found = map_rows(cluster, read, len(files), options.device, "Reading", FASTER_THAN_AN_ACTOR)
        queries = [query for _, block in sorted(found, key=lambda pair: pair[0][0]) for query in block]
        if all("problem" in query for query in queries):
            raise UserError(f"No photograph can be read. {queries[0]['path']} is {queries[0]['problem']}.")
        summary = run_job(folder, "similar", inputs | {"encoder": model.fingerprint, "data": dataset.fingerprint}, work)
    return SimilarResult(str(folder), **summary)


def _files(sources: Sequence[Location]) -> list[Location]:
    files = []
    for source in sources:
        if not source.exists():
            raise UserError(f"There is no file or folder {source}.")
        if source.is_dir() and read_record(source):
            raise UserError(f"{source} is a folder that retlab wrote. Give the photographs' own files.")
        files += (
            [source] if source.is_file() else [source / one.path for one in find_photographs(source, source.files())]
        )
    if not files:
        raise UserError("Give at least one photograph, or a folder that holds some.")
    return list(dict.fromkeys(files))


def _digest(file: Location) -> list[str]:
    try:
        return [printable(str(file)), fingerprint(file.read_bytes())]
    except FILE_FAULTS:
        return [printable(str(file))]


def _read(
    encoder: Encoder,
    files: list[Location],
    stored_as: PrepareSettings,
    key: bytes | None,
    settings: SimilarSettings,
    places: Indices,
    device: torch.device,
) -> list[Query]:
    """Each is reduced and compressed as the dataset's photographs were."""
    encoder.model.to(device)
    queries: list[Query] = []
    for place in places:
        query: Query = {"path": printable(str(files[place]))}
        queries.append(query)
        try:
            content = files[place].read_bytes()
            photograph, image, _ = reduce_photograph(io.BytesIO(content), stored_as, key)
        except (Unreadable, *FILE_FAULTS) as error:
            query["problem"] = f"unreadable: {getattr(error, 'strerror', None) or error}"
            continue
        pixels = encoder.preprocessing.pixels(decode_stored(encode_jpeg(image)))[None]
        query["features"] = encoder.embed_pixels(pixels, choose_dtype(settings.features.precision, device))[0]
        query |= {"signature": signature(image, find_field(image).box), "patient": photograph.patient}
        query["spelling"] = spelling_of(photograph.patient_id)
        query |= {"file": fingerprint(content), "picture": thumbnail(image) if place < ON_THE_PAGE else ""}
    return queries


def _own_rows(dataset: Dataset, queries: list[Query]) -> list[list[int]]:
    """For each, the dataset's rows that are the same file or a copy, and then those of its DICOM patient."""
    copies = copy_pairs(as_signatures([query["signature"] for query in queries]), dataset.signatures())
    files = np.array(dataset.manifest["file_fingerprint"].to_pylist(), object)
    patients = _patients(dataset) if any(query["patient"] for query in queries) else []
    own = [np.flatnonzero(files == query["file"]).tolist() for query in queries]
    for place, row in sorted(copies):
        own[place].append(row)
    for query, rows in zip(queries, own, strict=True):
        query["itself"] = rows[0] if rows else None
        for row, (pseudonym, spelling) in enumerate(patients if query["patient"] else ()):
            by_header = pseudonym and may_be_one_patient(pseudonym, query["patient"])
            by_table = spelling and spelling == query["spelling"]
            if by_header or by_table:
                rows.append(row)
    return own


def _patients(dataset: Dataset) -> list[tuple[str | None, tuple[str, ...]]]:
    """Each row's pseudonym from its own DICOM header, and the spelling of its ID, which may be the hospital's too."""
    rows = dataset.manifest.select(["shard", "row", "patient"]).to_pylist()
    pseudonyms = read_rows([(shard_file(dataset.folder, row["shard"]), row["row"]) for row in rows], "patient")
    return [(pseudonym, spelling_of(row["patient"] or "")) for pseudonym, row in zip(pseudonyms, rows, strict=True)]


def _rows(dataset: Dataset, query: Query) -> list[dict[str, Any]]:
    """A label that is named as one of the table's own columns gets a word before it."""
    first = dict.fromkeys(("photograph", "rank", "similarity", "path", "patient", "problem")) | {
        "photograph": query["path"]
    }
    rows = []
    for rank, (row, similarity) in enumerate(query.get("nearest", {}).items(), 1):
        found = {name: dataset.manifest[name][row].as_py() for name in ("path", "patient")}
        labels = {f"label {name}" if name in first else name: value for name, value in labels_of(dataset, row).items()}
        rows.append(first | found | {"rank": rank, "similarity": round(similarity, 6)} | labels)
    return rows or [first | {"problem": query.get("problem", "the dataset has no other patient")}]
