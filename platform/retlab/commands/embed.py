"""`retlab embed`: one row of features for each photograph."""

from __future__ import annotations

from dataclasses import dataclass

from retlab.cluster.connection import Cluster
from retlab.config.evaluation import EmbedSettings
from retlab.config.loading import Overrides, resolve
from retlab.data.corpus import Corpus
from retlab.errors import RetlabError, StorageError, UserError
from retlab.io import workspace
from retlab.io.migrations import unrefined
from retlab.io.records import fingerprint, refined, refuse_newer
from retlab.io.storage import Location, PathLike
from retlab.workflows.datasets import open_data
from retlab.workflows.feature_precision import quickest_precision
from retlab.workflows.features import EncoderLike, as_encoder, feature_column, features_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class EmbedResult:
    """The file of features, and its shape."""

    out: str
    photographs: int
    width: int

    def __str__(self) -> str:
        return f"Wrote {self.width} features for each of {self.photographs} photographs to {self.out}"


def embed(encoder: EncoderLike, data: PathLike, out: PathLike, *, overrides: Overrides = None) -> EmbedResult:
    """Write a Parquet file with each photograph's identity, labels and `features`."""
    settings = resolve(EmbedSettings, overrides)
    sources = workspace.sources(data)
    if len(sources) != 1:
        raise UserError(f"embed takes one folder or dataset, and was given {len(sources)}.")
    file, options = workspace.output(out, outside=sources), settings.features
    model = as_encoder(encoder, options)
    with Cluster(settings=settings.cluster) as cluster:
        dataset = open_data(cluster, sources[0], settings.prepare)
        decisive = [model.fingerprint, dataset.fingerprint, options.projected, options.precision]
        inputs = refined(fingerprint(unrefined(decisive)), decisive)
        _refuse_to_lose(file, inputs)
        precision = quickest_precision(cluster, model, options.device, options.precision)
        features = features_of(cluster, model, Corpus.of([dataset]), options.device, precision)
    features = model.project(features) if options.projected else features
    table = dataset.manifest.select(["id", "path", "split", "patient", *dataset.label_columns])
    about = {"format_version": FORMAT_VERSION, "encoder": model.name, "weights": model.fingerprint, "inputs": inputs}
    about["precision"] = precision
    table = table.append_column("features", feature_column(features))
    _refuse_to_lose(file, inputs)  # another job may have written it meanwhile
    file.write_table(table.replace_schema_metadata({f"retlab.{key}": str(value) for key, value in about.items()}))
    return EmbedResult(str(file), *features.shape)


def _refuse_to_lose(file: Location, inputs: str) -> None:
    if not file.exists():
        return
    try:
        about = file.read_table([]).schema.metadata or {}
    except StorageError:
        raise
    except RetlabError:
        about = {}
    refuse_newer(file, "features", int(about.get(b"retlab.format_version", 0)), FORMAT_VERSION)
    if about.get(b"retlab.inputs", b"").decode() not in (inputs, unrefined(inputs)):
        raise UserError(f"{file} exists, and doesn't hold these features. Choose another --out, or delete it.")
