"""`retlab similar`: the most alike photographs of other patients, with their labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from retlab.analysis.similar import Query, find_nearest
from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload, needs_ray
from retlab.cluster.shared_storage import require_shared
from retlab.config.common import PrepareSettings
from retlab.config.evaluation import SimilarSettings
from retlab.config.loading import Overrides, resolve
from retlab.config.section import FeaturePrecision
from retlab.data.corpus import Corpus
from retlab.data.decoding import Unreadable
from retlab.data.dicom import pseudonym_key
from retlab.data.photographs import decode_stored, find_photographs, may_be_dicom
from retlab.data.read_plan import Indices
from retlab.data.shards import printable
from retlab.encoders.encoder import Encoder
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.records import existing_record, fingerprint, read_record
from retlab.io.storage import FILE_FAULTS, Location, PathLike
from retlab.reports.formats import count_of
from retlab.reports.similar_report import ON_THE_PAGE, similar_report, similar_table
from retlab.reports.spreadsheet import write_rows
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike, as_encoder, features_of
from retlab.workflows.jobs import Job, Summary, run_job


@dataclass(frozen=True)
class SimilarResult:
    """The folder with the page and the table."""

    out: str
    photographs: int  # with the unreadable ones
    unreadable: int

    def __str__(self) -> str:
        lines = [f"Searched for {count_of(self.photographs, 'photograph')}."]
        if self.unreadable:
            lines.append(f"  {self.unreadable} unreadable: the column `problem` says why.")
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
    settings, asked, searched = resolve(SimilarSettings, overrides), workspace.existing(photos), workspace.sources(data)
    if len(searched) != 1:
        raise UserError(f"similar searches one folder or dataset, and was given {len(searched)}.")
    files, options = _files_in(asked), settings.features
    folder = workspace.output(out, outside=[*asked, *searched])
    inputs = {
        "settings": settings.recorded({"features": {"device"}, "cluster": True}),
        "photographs": {"count": len(files), "fingerprint": fingerprint([_digest(file) for file in files])},
    }
    earlier, model = existing_record(folder, "similar", inputs), as_encoder(encoder, options)

    with Cluster(settings=settings.cluster) as cluster:
        dataset = open_data(cluster, searched[0], settings.prepare, earlier)
        workload = Workload("prediction", len(files), options.device)
        if needs_ray(cluster, workload):
            require_shared(cluster, asked)
        key = pseudonym_key() if any(may_be_dicom(file.name) for file in files) else None
        stored_as = PrepareSettings(**dataset.record.inputs["settings"])
        reader = _QueryReader(model.image_side(), files, stored_as, key, options.precision)
        queries = [query for _, block in map_rows(cluster, reader, workload, "Reading") for query in block]
        readable = [query for query in queries if not query.problem]
        if not readable:
            raise UserError(f"No photograph can be read. {queries[0].path} is {queries[0].problem}.")

        def work(job: Job) -> Summary:
            features = features_of(cluster, model, Corpus.of([dataset]), options.device, options.precision)
            queried = np.array([query.features for query in readable])
            if options.projected:
                features, queried = model.project(features), model.project(queried)
            find_nearest(readable, queried, dataset, features, settings.neighbours)
            write_rows(folder / "similar.csv", similar_table(dataset, queries))
            (folder / "report.html").write_text(similar_report(dataset, model.name, queries))
            return {"photographs": len(queries), "unreadable": len(queries) - len(readable)}

        summary = run_job(folder, "similar", inputs | {"encoder": model.fingerprint, "data": dataset.fingerprint}, work)
    return SimilarResult(str(folder), **summary)


def _files_in(sources: Sequence[Location]) -> list[Location]:
    files = []
    for source in sources:
        if source.is_file():
            files.append(source)
        elif read_record(source):
            raise UserError(f"{source} is a folder that retlab wrote. Give the photographs' own files.")
        else:
            files += [source / entry.path for entry in find_photographs(source, source.files())]
    if not files:
        raise UserError("Give at least one photograph, or a folder that holds some.")
    return list(dict.fromkeys(files))


def _digest(file: Location) -> list[str]:
    try:
        return [printable(str(file)), fingerprint(file.read_bytes())]
    except FILE_FAULTS:
        return [printable(str(file))]


@dataclass(frozen=True)
class _QueryReader:
    """Reads and embeds some of the files, each reduced and compressed as the dataset's photographs were."""

    encoder: Encoder
    files: list[Location]
    stored_as: PrepareSettings
    pseudonym_key: bytes | None
    precision: FeaturePrecision

    def __call__(self, places: Indices, device: torch.device) -> list[Query]:
        self.encoder.model.to(device)
        return [self._query(place, choose_dtype(self.precision, device)) for place in places]

    def _query(self, place: int, dtype: torch.dtype) -> Query:
        path = printable(str(self.files[place]))
        try:
            query = Query.read(path, self.files[place].read_bytes(), self.stored_as, self.pseudonym_key)
        except (Unreadable, *FILE_FAULTS) as error:
            return Query(path, problem=f"unreadable: {getattr(error, 'strerror', None) or error}")
        pixels = self.encoder.preprocessing.pixels(decode_stored(query.stored))
        query.features = self.encoder.embed_pixels(pixels[None], dtype)[0]
        if place >= ON_THE_PAGE:  # no picture of it is needed
            query.stored = b""
        return query
