"""The settings of `fit` and `validate`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from retlab.config.common import ClusterSettings, PrepareSettings
from retlab.config.evaluation import OverlapSettings
from retlab.config.lesion_network import NetworkSettings
from retlab.config.section import Device, FeaturePrecision, OpenFraction, Section, Seed, Several

Aim = tuple[Literal["sensitivity", "specificity"], float]
USUAL_DRAWS = 2000


class ThresholdSettings(Section):
    """The operating point of a binary task, or of each label of a multi-label one. Give one of the two."""

    sensitivity: OpenFraction | None = None
    """The share of positive photographs to find. With neither set, 0.9."""
    specificity: OpenFraction | None = None
    """The share of negative photographs to clear."""

    @property
    def aim(self) -> Aim:
        return ("specificity", self.specificity) if self.specificity else ("sensitivity", self.sensitivity or 0.9)

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError("one threshold can aim at a sensitivity or at a specificity, not at both")
        return self


class ChoiceSettings(Section):
    """What `fit` chooses among, by cross-validation inside the development data."""

    folds: Annotated[int, Field(ge=2)] = 5
    """Folds of that cross-validation, and of the outer one where there is no test split."""
    repeats: PositiveInt | None = None
    """Times that it is repeated, with other folds. Unset, 25 for up to 160 photographs, and fewer for more."""
    sizes: Several[PositiveInt] = ()
    """Image sizes. Unset, each encoder's own, and 224 for the default one."""
    c_grid: Annotated[Several[PositiveFloat], Field(min_length=1)] = (10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5)
    """Inverse strengths of the L2 penalty on the mean loss, for features whose variances sum to 1."""


class ViewSettings(Section):
    """The default encoder, which joins the views of a photograph as `pretrain` does. `--encoder` replaces it."""

    encoder: str = "dinov2-small"
    """The ViT that reads the views."""
    disc: bool = True
    """Read a close view of the optic disc."""
    lesions: bool | str = True
    """Join the lesion network: `true` trains one on the data, and a folder from `retlab lesions` is used as it is."""
    network: NetworkSettings = NetworkSettings()


class StudyFeatureSettings(Section):
    """Where and how features are computed."""

    device: Device = "auto"
    """`cpu`, `cuda`, `mps` or `auto`, as for `train.device`."""
    precision: FeaturePrecision = "float32"
    """`auto` is quicker, but its probabilities differ a little from one machine to the next."""


class StudyReportSettings(Section):
    """What the report of `fit` or `validate` shows."""

    prevalence: OpenFraction = 0.1
    """Predictive values are also given at this prevalence."""
    patient_score: Literal["worst", "mean"] = "worst"
    """An eye or a patient gets the highest risk of its photographs, or their mean log-odds."""
    subgroups: Several[str] | None = None
    """Columns by which to break the results down. Unset, the eye and those kept with `prepare --keep`."""
    errors: Annotated[int, Field(ge=0)] = 6
    """Photographs shown of each kind of error. With none, the report shows no photograph or file name."""
    draws: Annotated[int, Field(ge=100)] = USUAL_DRAWS
    """Bootstrap draws. Left as it is, a column of many subgroups gets as many more as its test needs."""


class StudyTracking(Section):
    """What `fit` and `validate` log to MLflow."""

    experiment: Annotated[str, Field(min_length=1)] = "retlab"
    """The MLflow experiment."""
    model: bool = True
    """Log the model that `fit` makes."""
    pictures: bool | None = None
    """With `true`, the logged report keeps its worst errors, with their photographs and file names."""


class ValidateSettings(OverlapSettings):
    """The settings of `validate`."""

    seed: Seed = 0
    """Decides the folds and the bootstrap draws."""
    report: StudyReportSettings = StudyReportSettings()
    prepare: PrepareSettings = PrepareSettings()
    features: StudyFeatureSettings = StudyFeatureSettings()
    tracking: StudyTracking = StudyTracking()
    cluster: ClusterSettings = ClusterSettings()

    def decisive(self) -> dict[str, Any]:
        return self.recorded({"features": {"device"}, "tracking": True, "cluster": True})


class FitSettings(ValidateSettings):
    """The settings of `fit`."""

    threshold: ThresholdSettings = ThresholdSettings()
    choose: ChoiceSettings = ChoiceSettings()
    views: ViewSettings = ViewSettings()
