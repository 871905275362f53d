"""Who is behind an encoder or a model: the photographs and patients that it, or any part of it, was trained on.

Its folder may be published, so `provenance.parquet` there holds only hashes of photographs, and pseudonyms that need
the user's key. A signature holds a thumbnail, and a patient's code could be guessed. Those two stay in private
tables, in the folder of the job that did the training.
"""

from __future__ import annotations

import hmac
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from retlab.data.copies import as_signatures, copy_pairs
from retlab.data.dataset import Dataset
from retlab.data.people import codes_of_copies, patient_codes, users_key
from retlab.io import migrations, workspace
from retlab.io.records import fingerprint, refuse_newer
from retlab.io.storage import Location

FORMAT_VERSION = 1
PROVENANCE = "provenance.parquet"
TRAINED_ON, INHERITED = "photographs.parquet", "inherited.parquet"  # a job's private tables
JOB_DEPTH = 3  # an evaluation is this far above its `models/NAME/encoder`
PUBLIC = pa.schema(
    [
        ("fingerprint", pa.string()),  # of the stored photograph
        ("file_fingerprint", pa.string()),  # of its source file
        ("pseudonyms", pa.list_(pa.string())),  # of its patient
        ("labelled", pa.bool_()),  # whether its label was learnt from
    ]
)
PRIVATE = pa.schema([("fingerprint", pa.string()), ("signature", pa.binary()), ("patient", pa.list_(pa.string()))])
Flags = NDArray[np.bool_]


def describe_photographs(dataset: Dataset, codes: list[list[str]] | None = None) -> pa.Table:
    """All that recognises each of a dataset's photographs, and its patient, in another dataset.

    `codes` are the patients', where other datasets know more of them than this one.
    """
    codes = codes or codes_of_copies([dataset], dataset.manifest["group"].to_numpy())
    return pa.table(
        {
            "fingerprint": dataset.manifest["fingerprint"],
            "signature": pa.array([signature.tobytes() for signature in dataset.signatures()], pa.binary()),
            "file_fingerprint": dataset.manifest["file_fingerprint"],
            "patient": pa.array(codes, pa.list_(pa.string())),
            "pseudonyms": pa.array(_pseudonyms(codes), pa.list_(pa.string())),
        }
    )


@dataclass(frozen=True, eq=False)
class Provenance:
    """What something was trained on. `first | second` is the provenance of what is made from both."""

    photographs: pa.Table = field(default_factory=PUBLIC.empty_table)
    public_sets: tuple[str, ...] = ()  # in a published encoder's pre-training, of which only the names are known
    is_incomplete: bool = False  # some training left no list of its photographs
    private: tuple[pa.Table | Location, ...] = ()  # they may hold other photographs too, and are read when needed

    @classmethod
    def of(cls, described: pa.Table, labelled: bool = False) -> Provenance:
        """Of a training on these rows of `describe_photographs`."""
        public = described.append_column("labelled", pa.repeat(labelled, len(described)))
        return cls(_conformed(public, PUBLIC), private=(described,))

    @classmethod
    def read(cls, folder: Location) -> Provenance:
        """What `write` left in a folder, with the private tables of the job that the folder lies in."""
        table = (folder / PROVENANCE).read_table()
        about = json.loads(table.schema.metadata[b"retlab"])
        refuse_newer(folder, "provenance", about["format_version"], FORMAT_VERSION)
        private = _private_tables_around(folder)
        return cls(_conformed(table, PUBLIC), tuple(about["public_sets"]), about["is_incomplete"], private)

    def __or__(self, other: Provenance) -> Provenance:
        both = pa.concat_tables([self.photographs, other.photographs])
        if len(self.photographs) and len(other.photographs):
            both = _distinct(both)
        private = {table if isinstance(table, Location) else id(table): table for table in self.private + other.private}
        public_sets = tuple(dict.fromkeys(self.public_sets + other.public_sets))
        return Provenance(both, public_sets, self.is_incomplete or other.is_incomplete, tuple(private.values()))

    def with_labels(self) -> Provenance:
        """Only the photographs whose labels were learnt from."""
        return replace(self, photographs=self.photographs.filter(pc.field("labelled")))

    def write(self, folder: Location) -> None:
        """The part that may be published."""
        about = {"format_version": FORMAT_VERSION, "public_sets": self.public_sets, "is_incomplete": self.is_incomplete}
        table = self.photographs.sort_by("fingerprint")  # the manifest's order follows the file names
        (folder / PROVENANCE).write_table(table.replace_schema_metadata({"retlab": json.dumps(about)}))

    def seen_in(self, dataset: Dataset, separate_patient_ids: bool = False) -> Flags:
        """Marks the dataset's photographs that were trained on, their copies, and all those of the same patients."""
        if not len(self.photographs):
            return np.zeros(len(dataset.manifest), bool)
        seen = np.array(_is_among(dataset.manifest, self.photographs))
        private = self.private_table()
        signatures = as_signatures(private["signature"].drop_null().to_pylist())
        seen[[row for row, _ in copy_pairs(dataset.signatures(), signatures)]] = True
        if not separate_patient_ids:
            known = {*_flat(private["patient"]), *_flat(self.photographs["pseudonyms"])}
            codes = patient_codes(dataset)
            names = zip(codes, _pseudonyms(codes), strict=True)
            seen |= np.array([not known.isdisjoint(plain + keyed) for plain, keyed in names])
        return np.isin(dataset.units, dataset.units[seen])

    def unchecked(self, datasets: Sequence[Dataset], separate_patient_ids: bool = False) -> Iterator[str]:
        """What `seen_in` can't tell about these datasets. Each clause follows the name of an encoder or a model."""
        if self.is_incomplete:
            yield "doesn't list all the photographs that it was trained on"
        if not len(self.photographs):
            return
        others = self.photographs  # those of which these datasets don't tell enough themselves
        for dataset in datasets:
            others = others.filter(pc.invert(_is_among(others, dataset.manifest)))
        if not len(others):
            return
        private = self.private_table()
        unsigned = others.filter(pc.invert(pc.is_in(others["fingerprint"], private["fingerprint"])))
        if len(unsigned):
            yield (
                f"is apart from the job that made it, so resized or re-encoded copies of {len(unsigned)} photographs "
                "that it was trained on can't be recognised"
            )
        if separate_patient_ids:
            return
        if anonymous := sum(not names for names in others["pseudonyms"].to_pylist()):
            yield f"was trained on {anonymous} photographs with no patient ID, so their patients can't be recognised"
        coded = private.filter(pc.greater(pc.list_value_length(private["patient"]), 0))["fingerprint"]
        keyed = _flat(others.filter(pc.invert(pc.is_in(others["fingerprint"], coded)))["pseudonyms"])
        if keyed and {name.partition(":")[0] for name in keyed} != {_key_name(users_key())}:
            yield "names its patients under another pseudonym key, so they can't be recognised"

    def private_table(self) -> pa.Table:
        """The signatures and patients' codes of as many of the photographs as can be found."""
        wanted = self.photographs["fingerprint"]
        found = _rows_of(self.private, wanted)
        missing = wanted.filter(pc.invert(pc.is_in(wanted, found["fingerprint"])))
        if len(missing):  # of a folder that was copied out of its job
            cached = [_signature_cache() / name for name in _signature_cache().names() if name.endswith(".parquet")]
            found = pa.concat_tables([found, _rows_of(cached, missing)])
        return _distinct(found)


def record_training(job: Location, described: pa.Table, inherited: Provenance, labelled: bool = False) -> Provenance:
    """Write a job's private tables, and return the provenance of what it makes.

    `described` has the rows of `describe_photographs` that it trains on. `inherited` is that of all it starts from.
    """
    if len(inherited.photographs):
        (job / INHERITED).write_table(inherited.private_table())
    (job / TRAINED_ON).write_table(described)
    signatures = described.select(["fingerprint", "signature"])
    name = fingerprint(signatures["fingerprint"].to_pylist())
    (_signature_cache() / f"{name}.parquet").write_table(signatures)
    return inherited | Provenance.of(described, labelled)


def provenance_of_run(run: Location) -> Provenance:
    """Of all that a run of `pretrain` or `lesions` has trained."""
    return _stored(run) or _upgraded(migrations.training_of_run(run))


def provenance_of_encoder(folder: Location, run: Location | None) -> Provenance:
    """`run` is the one that made it, if it still lies there."""
    if run:
        return provenance_of_run(run) | (_stored(folder) or Provenance())
    return _stored(folder) or _upgraded(migrations.training_of_encoder(folder))


def provenance_of_model(folder: Location, datasets: Sequence[Dataset] = ()) -> Provenance:
    """`datasets` are those at hand, which may tell more of an older model."""
    return _stored(folder) or _upgraded(migrations.training_of_model(folder, datasets, describe_photographs))


def _stored(folder: Location) -> Provenance | None:
    return Provenance.read(folder) if (folder / PROVENANCE).is_file() else None


def _upgraded(training: migrations.Training) -> Provenance:
    listed = Provenance.of(training.photographs, training.labelled) if len(training.photographs) else Provenance()
    return replace(listed, public_sets=training.public_sets, is_incomplete=training.is_incomplete)


def _private_tables_around(folder: Location) -> tuple[Location, ...]:
    job = next((job for job in (folder, *folder.ancestors(JOB_DEPTH)) if (job / TRAINED_ON).is_file()), None)
    return tuple(job / name for name in (TRAINED_ON, INHERITED) if (job / name).is_file()) if job else ()


def _signature_cache() -> Location:
    return workspace.cache_folder() / "signatures"


def _pseudonyms(codes: list[list[str]]) -> list[list[str]]:
    """Each starts with its key's name, by which a reader with another key knows that it can't compare them."""
    key = users_key() if any(codes) else b""
    key_name = _key_name(key)
    return [[f"{key_name}:{hmac.digest(key, code.encode(), 'sha256').hex()[:16]}" for code in own] for own in codes]


def _key_name(key: bytes) -> str:
    return fingerprint(key)[:8]


def _is_among(table: pa.Table, others: pa.Table) -> Any:
    """For each row, whether `others` has the same stored photograph or the same source file."""
    same_stored = pc.is_in(table["fingerprint"], others["fingerprint"])
    same_source = pc.is_in(table["file_fingerprint"], others["file_fingerprint"], skip_nulls=True)
    return pc.or_(same_stored, same_source)


def _rows_of(tables: Sequence[pa.Table | Location], fingerprints: pa.ChunkedArray) -> pa.Table:
    found = [PRIVATE.empty_table()]
    for source in tables:
        table = _conformed(source.read_table() if isinstance(source, Location) else source, PRIVATE)
        found.append(table.filter(pc.is_in(table["fingerprint"], fingerprints)))
    return pa.concat_tables(found)


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The schema's columns. Those that the table lacks are empty."""
    columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names]
    return pa.table(columns, names=schema.names).cast(schema)


def _distinct(table: pa.Table) -> pa.Table:
    keys = zip(*(table[name].to_pylist() for name in table.column_names if name != "signature"), strict=True)
    rows = {str(key): row for row, key in enumerate(keys)}
    return table.take(pa.array(rows.values(), pa.int64()))


def _flat(lists: pa.ChunkedArray) -> list[str]:
    return list(pc.list_flatten(lists).to_pylist())
