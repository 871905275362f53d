"""All that retlab knows about what its earlier releases stored. Their folders are upgraded as they are read.

The releases are commits f53be84 (the first) and ab6ba27. tests/samples holds what they wrote. No other module has a
branch for an older format: it hands what it has read to a function here, and gets back today's form.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from retlab.errors import UserError
from retlab.io.storage import Location, PathLike

if TYPE_CHECKING:
    from retlab.data.dataset import Dataset
    from retlab.io.records import Record

Json = dict[str, Any]

# Records and identities

IDENTITY_VERSION = "identity_version"  # a key among a record's inputs, which neither release wrote
UNRECORDED_INPUTS = ("weights", "scored")  # nor did they write these


def comparable_inputs(record: Record, inputs: Json) -> tuple[Json, Json]:
    """A record's inputs and a job's, in one form. What a release didn't record is left out."""
    stored = dict(record.inputs)
    if record.is_from_earlier_release:
        inputs = {key: unrefined(value) for key, value in inputs.items() if key not in UNRECORDED_INPUTS}
        if record.kind == "fit" and "encoders" in inputs:  # ab6ba27 listed one again for each choice of its views
            for side in (stored, inputs):
                side["encoders"] = list(dict.fromkeys(side["encoders"]))
    return {key: stored.get(key) for key in inputs}, inputs


def was_default(record: Record, name: str, value: Any) -> bool:
    """Whether a release recorded this input as its default, which is another today."""
    return record.is_from_earlier_release and (name.removeprefix("settings."), value) in _earlier("defaults").items()


def unrefined(value: Any) -> Any:
    """Any JSON value, with each identity of `records.refined` cut to its first part, as the releases stored it."""
    return json.loads(re.sub(r'(?<=[0-9a-f]{20})\+[0-9a-f]{12}"', '"', json.dumps(value)))


def keeps_its_photographs(job: Record | None) -> bool:
    """Whether a job holds a release's results, and so goes on scoring the photographs that the release chose.

    An unfinished evaluation holds some. An unfinished `fit` or `validate` starts again.
    """
    return job is not None and job.is_from_earlier_release and (job.complete or job.kind == "evaluation")


def may_have_labels(dataset: Record, labels: str) -> bool:
    """Whether a cached dataset may be of the labels with this digest. The first release digested them otherwise."""
    is_from_first_release = "without_patient" not in dataset.details
    return is_from_first_release or dataset.inputs["labels"] == labels


def refuse_other_classes(job: Location, record: Record | None, datasets: Sequence[Dataset]) -> None:
    """The releases didn't record which class was the positive one, but the job's models tell."""
    if record is None or not record.is_from_earlier_release:
        return
    tasks = {(dataset.name, name): task for dataset in reversed(datasets) for name, task in dataset.tasks.items()}
    models = [job / "model", *(job / "models" / name for name in (job / "models").names())]
    for file in (model / "model.json" for model in models):
        about = file.read_json() if file.is_file() else {}
        if about.get("format_version") != 1:  # a segmenter, or a model that was written since
            continue
        stored = about["task"]
        task = tasks.get((about["dataset"], stored["name"]))
        if task and task.kind == "binary" and list(task.classes) == stored["classes"][::-1]:
            raise UserError(
                f"{job} was made differently: the positive class of {task.name} was {stored['classes'][1]} there, "
                f"and is {task.classes[1]} now. Choose another --out."
            )


def refuse_refitted_model(validation: Location, record: Record | None, model: Location) -> None:
    """The releases knew a model by its head alone. One that is younger than its validation is another model."""
    if record is None or not record.is_from_earlier_release:
        return
    about = (model / "model.json").read_json()
    if about["format_version"] != 1 or about["provenance"]["created"] > record.provenance["created"]:
        raise UserError(f"{validation} validated a model that has been fitted again since. Choose another --out.")


def holds_out_patients(search: Record | None, has_trials: bool) -> bool:
    """A search that began before patients were held out goes on as it began, so that its trials stay comparable."""
    return not has_trials or bool(search and search.details.get("holds_out_patients"))


def plain_demos_task(run: Record | None) -> Literal["lesions", "side"]:
    """What the synthetic images of a run with no --data and no views are labelled for."""
    return "lesions" if run and run.is_from_earlier_release else "side"


# Who was trained on. The releases wrote no `provenance.parquet`, so it is put together from what they left.


@dataclass(frozen=True)
class Training:
    """What is known of the photographs behind a run, an encoder or a model."""

    photographs: pa.Table = field(default_factory=lambda: pa.table({}))  # some columns of `describe_photographs`
    labelled: bool = False
    public_sets: tuple[str, ...] = ()
    is_incomplete: bool = False


def training_of_run(run: Location) -> Training:
    if not (run / "photographs.parquet").is_file():
        return Training(is_incomplete=True)
    return Training((run / "photographs.parquet").read_table(), public_sets=_public_sets_of_start(run))


def training_of_encoder(folder: Location) -> Training:
    """Of one that lies in no run, or is a run's start. Only those that retlab saved name their preprocessing."""
    if folder.name == "start" and (folder.parent / "retlab.json").is_file():
        return Training(public_sets=_public_sets_of_start(folder.parent))
    return Training(is_incomplete="retlab_preprocessing" in (folder / "config.json").read_json())


def training_of_model(
    folder: Location, datasets: Sequence[Dataset], describe: Callable[[Dataset], pa.Table]
) -> Training:
    """`fit` left a list of hashes. An evaluation listed rows of its dataset, which must be among `datasets` to tell."""
    if (folder / "developed_on.json").is_file():
        return Training(_developed_on(folder), labelled=True)
    evaluation, about = folder.parent.parent, (folder / "model.json").read_json()
    lies_in_evaluation = (evaluation / "retlab.json").is_file() and (evaluation / "folds.parquet").is_file()
    if folder.parent.name != "models" or not lies_in_evaluation:
        return Training(is_incomplete=True)
    contents = (evaluation / "retlab.json").read_json()["inputs"]["data"].get(about["dataset"])
    dataset = next((dataset for dataset in datasets if dataset.contents == contents), None)
    if dataset is None:
        return Training(is_incomplete=True)
    is_fitted = pc.field("part") != "test"
    for column, value in (("dataset", about["dataset"]), ("task", about["task"]["name"]), ("fold", about["fold"])):
        is_fitted &= pc.field(column) == value
    fitted = (evaluation / "folds.parquet").read_table().filter(is_fitted)
    return Training(describe(dataset).filter(pc.is_in(dataset.manifest["id"], fitted["id"])), labelled=True)


def _public_sets_of_start(run: Location) -> tuple[str, ...]:
    record = (run / "retlab.json").read_json() if (run / "retlab.json").is_file() else {}
    return tuple(record.get("details", {}).get("start_trained_on", ()))


def _developed_on(model: Location) -> pa.Table:
    """The signatures beside the model came without their photographs' hashes, so each is named by its own."""
    if not (model.parent / "photographs.parquet").is_file():
        return pa.table({"fingerprint": (model / "developed_on.json").read_json()})
    signatures = (model.parent / "photographs.parquet").read_table()["signature"].to_pylist()
    names = [hashlib.sha256(signature).hexdigest()[:20] for signature in signatures]
    return pa.table({"fingerprint": names, "signature": signatures})


# Recipes, search spaces and defaults, from migrations.yaml


def earlier_recipes() -> list[Mapping[str, Json]]:
    """Each past meaning of the built-in recipes' names, for `load_recipe`."""
    return list(_earlier("recipes"))


def earlier_space(space: PathLike) -> Json:
    """The overrides with which a built-in search space is what it was. The user's own go on top."""
    return dict(_earlier("spaces").get(str(space).removeprefix("tune_spaces/").removesuffix(".yaml"), {}))


@functools.cache
def _earlier(part: str) -> Any:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())[part]


# Results


def upgraded_summary(kind: str, stored: Json) -> Json:
    """A job's `summary.json`. The first release's searches had no intervals, and its leaderboards no `labels`."""
    if kind == "search":
        return {"won": stored["best_score"] > stored["reference_score"]} | stored
    if kind == "evaluation":
        rows = [{"labels": f"{row['protocol']} {row['budget']}"} | row for row in stored["leaderboard"]]
        return stored | {"leaderboard": rows}
    return stored


def provide_former_tune_module() -> None:
    """Ray Tune's pickles of a release's search refer to the function that named its trials, and never call it."""
    for name in ("retlab.stages.search_loop", "retlab.runtime.tune"):
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["_name"] = None


def discard_fits_of_other_folds(evaluation: Location, folds: Mapping[Location, int]) -> None:
    """The first release cross-validated on a test split that had no training split beside it.

    `folds` is the number that each cell's file of predictions should hold.
    """
    for file, count in folds.items():
        if file.is_file() and len(file.read_table(["fold"])["fold"].unique()) != count:
            (evaluation / "cells").remove()
            (evaluation / "models").remove()


# Models, encoders and checkpoints


def predates_checksums(metadata: Mapping[str, str]) -> bool:
    """Whether a checkpoint is one of the first of pre-training's, or an earlier fine-tuning's or mask head's."""
    return set(metadata) in ({"progress", "scaler"}, {"notes"})


def upgrade_supervised_checkpoint(tensors: Json, notes: Json, optimised: Sequence[str]) -> tuple[Json, Json]:
    """Of a fine-tuning or a segmentation head. The releases numbered the parameters whose names are `optimised`."""
    if "notes" not in notes:
        return tensors, notes
    if any(name.startswith("last/") for name in tensors):
        epochs, scaler = notes["notes"]
    else:  # a segmentation head's notes were its losses
        epochs, scaler = list(enumerate(notes["notes"], 1)), {}

    def renamed(name: str) -> str:
        part, rest = name.split("/", 1)
        if part == "optimizer":
            index, key = rest.split("/")
            return f"optimizer/{optimised[int(index)]}/{key}"
        return name if part == "best" else f"model/{rest}"

    return {renamed(name): tensor for name, tensor in tensors.items()}, {"epochs": epochs, "scaler": scaler}


def upgraded_model(manifest: Json) -> Json:
    """A `model.json` of format 1 (a classifier) or 100 (a segmenter), in format 2. Any other is left as it is."""
    kind = manifest.get("kind", "classifier")
    if (kind, manifest["format_version"]) not in (("classifier", 1), ("segmenter", 100)):
        return manifest
    encoder = {"readout": "cls"} | manifest["encoder"]  # the first release had no other read-out
    return manifest | {"format_version": 2, "kind": kind, "encoder": encoder}


def upgraded_model_digest(stored: str, current: str) -> str:
    """The digest in the `model` column of predictions. The releases wrote only its part before the plus."""
    return current if stored == current.partition("+")[0] else stored


POOLED_PARTS = {"whole": 1, "disc": 0.5, "lesions": 0.4}
TEXTURED_PARTS = {"whole": 0.3, "whole texture": 1, "disc texture": 0.3, "macula texture": 0.5, "lesions": 0.45}


def upgraded_joined_views(entry: Json) -> Json:
    """The entry for joined views in an encoder's `config.json`. ab6ba27 didn't list the parts with their weights."""
    if "parts" in entry:
        return entry
    weights = TEXTURED_PARTS if entry.get("textures") else POOLED_PARTS
    absent = {part for part in ("disc", "lesions") if not entry[part]}
    parts = [[part, weight] for part, weight in weights.items() if part not in absent]
    return {"textures": False, "mixed": False, "recentres": False} | entry | {"parts": parts}
