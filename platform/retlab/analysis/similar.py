"""Finding the photographs of a dataset that are most like a new one, apart from its own patient's."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from retlab.config.common import PrepareSettings
from retlab.data.copies import as_signatures, copy_pairs, signature
from retlab.data.dataset import Dataset
from retlab.data.dicom import may_be_one_patient
from retlab.data.field_of_view import find_field
from retlab.data.labels.names import spelling_of
from retlab.data.photographs import encode_jpeg
from retlab.data.shards import read_rows, reduce_photograph, shard_file
from retlab.evaluation.neighbours import Neighbours
from retlab.evaluation.photographs import Features
from retlab.io.records import fingerprint


@dataclass
class Query:
    """A photograph that is asked about. One that can't be read has only its path and its `problem`."""

    path: str
    problem: str = ""
    stored: bytes = b""  # as a dataset would store it
    file_fingerprint: str = ""
    signature: bytes = b""
    pseudonym: str | None = None  # of the patient in its DICOM header
    patient_id: str = ""  # as that header has it
    features: Features | None = None
    copies: list[int] = field(default_factory=list)  # the dataset's rows that show this same photograph
    patients_rows: list[int] = field(default_factory=list)  # those of its DICOM patient
    nearest: dict[int, float] = field(default_factory=dict)  # the similarity of each row that was found

    @classmethod
    def read(cls, path: str, content: bytes, stored_as: PrepareSettings, key: bytes | None) -> Query:
        photograph, image, _ = reduce_photograph(io.BytesIO(content), stored_as, key)
        return cls(
            path,
            stored=encode_jpeg(image),
            file_fingerprint=fingerprint(content),
            signature=signature(image, find_field(image).box),
            pseudonym=photograph.patient,
            patient_id=photograph.patient_id,
        )


def find_nearest(queries: Sequence[Query], queried: Features, dataset: Dataset, features: Features, count: int) -> None:
    """Fill in each query's `count` nearest rows. `queried` are the queries' features, and `features` the dataset's."""
    _find_copies(queries, dataset)
    _find_patients(queries, dataset)
    similarities = (row for block in Neighbours(features).similarities(queried) for row in block)
    for query, similarity in zip(queries, similarities, strict=True):
        own_patients = dataset.units[query.copies + query.patients_rows]
        others = np.flatnonzero(~np.isin(dataset.units, own_patients))
        nearest = others[np.argsort(-similarity[others], kind="stable")[:count]]
        query.nearest = dict(zip(nearest.tolist(), similarity[nearest].tolist(), strict=True))


def _find_copies(queries: Sequence[Query], dataset: Dataset) -> None:
    """The same file comes first, and then resized or re-encoded copies."""
    files = np.array(dataset.manifest["file_fingerprint"].to_pylist(), object)
    for query in queries:
        query.copies = np.flatnonzero(files == query.file_fingerprint).tolist()
    signatures = as_signatures([query.signature for query in queries])
    for place, row in sorted(copy_pairs(signatures, dataset.signatures())):
        queries[place].copies.append(row)


def _find_patients(queries: Sequence[Query], dataset: Dataset) -> None:
    """By each row's own DICOM header, or by its ID in the label table, which may be the hospital's too."""
    with_patient = [query for query in queries if query.pseudonym]
    if not with_patient:
        return
    entries = dataset.manifest.select(["shard", "row", "patient"]).to_pylist()
    pseudonyms = read_rows([(shard_file(dataset.folder, entry["shard"]), entry["row"]) for entry in entries], "patient")
    spellings = [spelling_of(entry["patient"] or "") for entry in entries]
    for query in with_patient:
        own_spelling = spelling_of(query.patient_id)
        for row, (pseudonym, spelling) in enumerate(zip(pseudonyms, spellings, strict=True)):
            by_header = pseudonym and may_be_one_patient(pseudonym, str(query.pseudonym))
            by_table = spelling and spelling == own_spelling
            if by_header or by_table:
                query.patients_rows.append(row)
