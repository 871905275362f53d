"""The provenance of any stored folder. That of an earlier release is put together from what it left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from retlab.data.dataset import Dataset
from retlab.data.provenance import PROVENANCE, TRAINED_ON, Provenance, describe_photographs
from retlab.io.records import fingerprint, read_record
from retlab.io.storage import Location

DEVELOPED_ON = "developed_on.json"  # an earlier release's hashes of the photographs behind a model of `fit`


def provenance_of_run(run: Location) -> Provenance:
    """Of all that a run of `pretrain` or `lesions` has trained."""
    if (run / PROVENANCE).is_file():
        return Provenance.read(run)
    if not (run / TRAINED_ON).is_file():
        return Provenance(is_incomplete=True)
    record = read_record(run)
    public_sets = tuple(record.details.get("start_trained_on", ())) if record else ()
    own = Provenance.of((run / TRAINED_ON).read_table(["fingerprint"]))
    return replace(own, public_sets=public_sets, private=(run / TRAINED_ON,))


def provenance_of_encoder(folder: Location, run: Location | None) -> Provenance:
    """`run` is the one that made it, if it still lies there."""
    own = Provenance.read(folder) if (folder / PROVENANCE).is_file() else None
    if run:
        return provenance_of_run(run) | (own or Provenance())
    if own:
        return own
    if folder.name == "start" and (record := read_record(folder.parent)):
        return Provenance(public_sets=tuple(record.details.get("start_trained_on", ())))
    return Provenance(is_incomplete="retlab_preprocessing" in (folder / "config.json").read_json())


def provenance_of_model(folder: Location, datasets: Sequence[Dataset] = ()) -> Provenance:
    """An earlier release's evaluation listed rows of its dataset, which tell only if that is among the `datasets`."""
    if (folder / PROVENANCE).is_file():
        return Provenance.read(folder)
    described = _developed_on(folder) if (folder / DEVELOPED_ON).is_file() else _fold_of(folder, datasets)
    return Provenance(is_incomplete=True) if described is None else Provenance.of(described, labelled=True)


def _developed_on(model: Location) -> pa.Table:
    """The signatures beside the model came without their hashes, so each gets a name of its own."""
    if not (model.parent / TRAINED_ON).is_file():
        return pa.table({"fingerprint": (model / DEVELOPED_ON).read_json()})
    signatures = (model.parent / TRAINED_ON).read_table()["signature"].to_pylist()
    return pa.table({"fingerprint": list(map(fingerprint, signatures)), "signature": signatures})


def _fold_of(model: Location, datasets: Sequence[Dataset]) -> pa.Table | None:
    evaluation, about = model.parent.parent, (model / "model.json").read_json()
    if model.parent.name != "models" or not (evaluation / "folds.parquet").is_file():
        return None
    record = read_record(evaluation)
    fitted_on = record.inputs["data"].get(about["dataset"]) if record else None
    dataset = next((dataset for dataset in datasets if dataset.contents == fitted_on), None)
    if dataset is None:
        return None
    is_fitted = pc.field("part") != "test"
    for column, value in (("dataset", about["dataset"]), ("task", about["task"]["name"]), ("fold", about["fold"])):
        is_fitted &= pc.field(column) == value
    fitted = (evaluation / "folds.parquet").read_table().filter(is_fitted)
    return describe_photographs(dataset).filter(pc.is_in(dataset.manifest["id"], fitted["id"]))
