"""Which photographs of several datasets show one person: copies, and those with the same patient ID."""

from __future__ import annotations

import functools
import itertools
import secrets
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from retlab.data.copies import copy_pairs, equal_key_links, linked
from retlab.data.dataset import Dataset
from retlab.data.dicom import ISSUER, pseudonym_key, pseudonym_of
from retlab.data.labels.names import spelling_of
from retlab.data.read_plan import Indices
from retlab.io.records import fingerprint

DICOM_PSEUDONYM = "dicom-"


def users_key() -> bytes:
    """The user's pseudonym key. Where none can be kept, as in a read-only home, one that ends with this process."""
    try:
        return pseudonym_key()
    except OSError:
        return _passing_key()


def patient_codes(dataset: Dataset) -> list[list[str]]:
    """For each photograph, the codes by which its patient is known in any dataset. Without an ID, it has none.

    One code is blind to case, punctuation and leading zeros. The other is that of a DICOM file with the same ID.
    """
    patients = dataset.manifest["patient"].to_pylist()
    named = set(filter(None, patients))
    key = users_key() if named else b""
    codes = {patient: [fingerprint(spelling) for spelling in _spellings(patient, key)] for patient in named}
    return [codes.get(patient, []) for patient in patients]


def codes_of_copies(datasets: Sequence[Dataset], copies: Indices) -> list[list[str]]:
    """For the datasets' photographs in turn, the `patient_codes` of each and of its copies, which may lack an ID."""
    own = [codes for dataset in datasets for codes in patient_codes(dataset)]
    shared: dict[int, set[str]] = defaultdict(set)
    for group, codes in zip(copies.tolist(), own, strict=True):
        shared[group].update(codes)
    return [sorted(shared[group]) for group in copies.tolist()]


def copies_across(datasets: Sequence[Dataset]) -> Indices:
    """For the datasets' photographs in turn, a number that each shares with its copies."""
    starts = np.cumsum([0, *(len(dataset.manifest) for dataset in datasets)])
    groups = [
        (place, group) for place, dataset in enumerate(datasets) for group in dataset.manifest["group"].to_pylist()
    ]
    stored = [digest for dataset in datasets for digest in dataset.manifest["fingerprint"].to_pylist()]
    links = equal_key_links(groups) + equal_key_links(stored)
    signatures = [dataset.signatures() for dataset in datasets] if len(datasets) > 1 else []
    for first, second in itertools.combinations(range(len(signatures)), 2):
        pairs = copy_pairs(signatures[first], signatures[second])
        links += [(starts[first] + row, starts[second] + other_row) for row, other_row in pairs]
    return linked(len(groups), links)


def people_across(datasets: Sequence[Dataset], copies: Indices, separate_patient_ids: bool) -> Indices:
    """Likewise, a number that each shares with its `copies` and with its patient's other photographs."""
    links = equal_key_links(copies.tolist())
    first_row: dict[tuple[int, str], int] = {}
    start = 0
    for place, dataset in enumerate(datasets):
        numbering = place if separate_patient_ids else 0
        for row, codes in enumerate(patient_codes(dataset), start):
            links += [(first_row.setdefault((numbering, code), row), row) for code in codes]
        start += len(dataset.manifest)
    return linked(len(copies), links)


def _spellings(patient: str, key: bytes) -> list[str]:
    if patient.startswith(DICOM_PSEUDONYM):
        return [patient.partition(ISSUER)[0]]  # without the issuer, which another source may not name
    return [" ".join(spelling_of(patient)) or patient, pseudonym_of(patient, key)]


@functools.cache
def _passing_key() -> bytes:
    return secrets.token_bytes(32)
