"""`model.json`: what a model predicts, how it was fitted, and which encoder it needs."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, ValidationError

from retlab.config.common import PrepareSettings
from retlab.config.fit import Aim
from retlab.config.section import FeaturePrecision
from retlab.data.shards import LARGE_SIDE
from retlab.data.tasks import Task
from retlab.encoders.encoder import Encoder
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import UserError
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.io import records
from retlab.io.migrations import upgraded_model
from retlab.io.storage import Location

FORMAT_VERSION = 2
MANIFEST = "model.json"


def _read_by(cls: Any) -> PlainValidator:
    """For a dataclass that reads its own JSON. Pydantic would turn its 1 into 1.0, which changes fingerprints."""
    return PlainValidator(lambda value: value if isinstance(value, cls) else cls.from_json(value))


class EncoderEntry(BaseModel, frozen=True):
    """The encoder under a model's head: where its weights are, and how it is run."""

    name: str
    fingerprint: str
    stored: bool  # whether the model's folder holds the whole encoder
    loaded_as: dict[str, Any] | None  # if not, the name and the options that load it
    tuned: bool
    preprocessing: Annotated[Preprocessing, _read_by(Preprocessing), PlainSerializer(asdict)]
    readout: str
    projected: bool  # whether the head reads a CLIP model's features after their projection
    precision: FeaturePrecision

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        precision: FeaturePrecision,
        name: str | None = None,
        tuned: bool = False,
        projected: bool = False,
        keep_weights: bool = False,
    ) -> EncoderEntry:
        """A network that timm builds is stored, unless a download gives the same weights and none are to be kept."""
        projected = projected and encoder.projection is not None
        source = (encoder.origin.loaded_as or {}).get("name")
        is_download = source is not None and "@" not in source and "local-dir:" not in source
        can_be_stored = isinstance(encoder, TimmEncoder) and not projected
        stored = can_be_stored and (keep_weights or tuned or not is_download)
        return cls(
            name=name or encoder.name,
            fingerprint=encoder.fingerprint,
            stored=stored,
            loaded_as=None if stored else encoder.origin.loaded_as,
            tuned=tuned,
            preprocessing=encoder.preprocessing,
            readout=encoder.readout,
            projected=projected,
            precision=precision,
        )


class Manifest(BaseModel, frozen=True):
    """What every model records. It holds no file name or patient ID."""

    format_version: int = FORMAT_VERSION
    protocol: str  # `fit`, or one of an evaluation's
    dataset: str
    synthetic: bool
    train_labels: int
    validation_labels: int | None = None
    fold: int = 0
    folds: int = 1
    prepare: PrepareSettings  # how the training photographs were stored
    encoder: EncoderEntry
    epochs: list[dict[str, Any]] = []
    provenance: dict[str, Any] = Field(default_factory=records.provenance)

    @property
    def reduction(self) -> PrepareSettings:
        """How a new photograph is reduced, to look as those in training did."""
        return self.prepare


class ClassifierManifest(Manifest, frozen=True):
    """The manifest of a model that gives a class, labels or a number for each photograph."""

    kind: Literal["classifier"] = "classifier"
    task: Annotated[Task, _read_by(Task), PlainSerializer(asdict)]
    outcome: str | None = None  # the user's name for what is predicted
    c: float | None = None  # the head's inverse penalty
    temperature: float = 1  # the head's logits are divided by it
    threshold: float | list[float] | None = None  # on the logits before the temperature; a list for several labels
    sensitivity: float | None = None  # the threshold was set to reach one of these two
    specificity: float | None = None
    choice: dict[str, Any] | None = None  # the features that `fit` chose
    development: dict[str, Any] | None = None  # a summary of `fit`'s data
    recalibrated_on: str | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """As predictions name them. The user's name for a yes-or-no outcome replaces the task's own classes."""
        is_named = self.outcome and self.task.kind == "binary"
        return (f"no {self.outcome}", f"{self.outcome}") if is_named else self.task.classes

    @property
    def aim(self) -> Aim | None:
        """What the threshold was set to reach."""
        if self.threshold is None:
            return None
        return ("sensitivity", self.sensitivity) if self.sensitivity else ("specificity", self.specificity or 0)


class SegmenterManifest(Manifest, frozen=True):
    """The manifest of a model that gives a mask for each class."""

    kind: Literal["segmenter"] = "segmenter"
    classes: tuple[str, ...]
    thresholds: list[float]  # on the logits
    canvas: Canvas
    head: str  # which network
    channels: int

    @property
    def reduction(self) -> PrepareSettings:
        """Masks cover the whole frame, and were learnt at a larger size."""
        return PrepareSettings(long_side=max(LARGE_SIDE, self.prepare.long_side))


def read_manifest(folder: Location) -> ClassifierManifest | SegmenterManifest:
    try:
        stored = upgraded_model(dict((folder / MANIFEST).read_json()))
        records.refuse_newer(folder, "model", stored["format_version"], FORMAT_VERSION)
        return SegmenterManifest(**stored) if stored["kind"] == "segmenter" else ClassifierManifest(**stored)
    except ValidationError as error:
        entry = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{folder / MANIFEST} is damaged: its `{entry}` is missing or wrong.") from error
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged, or isn't retlab's.") from error
