"""The settings of `embed` and `evaluate`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from retlab.config.settings import Device, OpenFraction, Precision, PrepareSettings, Section, Seed

Item = TypeVar("Item")


def _as_list(value: Any) -> Any:
    """Takes `0.1` and `0.1,0.2` as well as `[0.1, 0.2]`."""
    return value if isinstance(value, list | tuple) else [part.strip() for part in str(value).split(",")]


Several = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]


class FeatureSettings(Section):
    pooling: Literal["cls", "mean"] | None = None
    """A timm ViT's [CLS], or the mean of its patch tokens. Unset, each encoder's own."""
    projected: bool = False
    """Take a CLIP model's features after its projection."""
    image_size: PositiveInt | None = None
    """Unset, each encoder's own."""
    device: Device = "auto"
    """`cpu`, `cuda`, or `auto` for GPUs where the cluster has them."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on a GPU, else float32."""


class EmbedSettings(Section):
    prepare: PrepareSettings = PrepareSettings()
    features: FeatureSettings = FeatureSettings()


class SplitSettings(Section):
    folds: Annotated[int, Field(ge=2)] = 5
    """Folds, where there is no official test split."""
    validation: Annotated[float, Field(ge=0.05, le=0.5)] = 0.2
    """Share of training that is held out, where there is no official validation split. Rounded to 1/n."""
    score_on: Literal["test", "validation"] = "test"
    """`validation` leaves the test photographs unread, for choosing among settings."""


class ProbeSettings(Section):
    c_grid: Annotated[Several[PositiveFloat], Field(min_length=1)] = (1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100)
    """The inverse strengths of the L2 penalty to choose from."""
    specificity: OpenFraction | None = None
    """The specificity at which sensitivity is reported. Unset, 0.9, or 0.85 for REFUGE."""


class FewShotSettings(Section):
    fractions: Several[OpenFraction] = (0.05, 0.1, 0.2)
    """Shares of the training labels."""
    per_class: Several[PositiveInt] = ()
    """Numbers of training labels for each class."""
    seeds: PositiveInt = 5
    """Subsets at each budget."""


class ZeroShotSettings(Section):
    prompts: str | dict[str, str] | None = None
    """A prompt file for every task, or one for each by its name. Unset, the built-in ones."""


class ReportSettings(Section):
    draws: Annotated[int, Field(ge=100)] = 10_000
    """Bootstrap draws."""
    subgroups: Several[str] = ()
    """Manifest columns by which to break the results down."""


class EvaluationTracking(Section):
    experiment: Annotated[str, Field(min_length=1)] = "retlab"
    """The MLflow experiment."""
    predictions: bool = False
    """Also log `predictions.parquet`, which holds file names and patient IDs."""


class EvaluateSettings(EmbedSettings):
    seed: Seed = 0
    """Decides the folds, subsets and bootstrap draws."""
    splits: SplitSettings = SplitSettings()
    probe: ProbeSettings = ProbeSettings()
    few_shot: FewShotSettings = FewShotSettings()
    zero_shot: ZeroShotSettings = ZeroShotSettings()
    report: ReportSettings = ReportSettings()
    tracking: EvaluationTracking = EvaluationTracking()

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result. The others may change when an evaluation is resumed."""
        return self.model_dump(mode="json", exclude={"features": {"device"}, "tracking": True})
