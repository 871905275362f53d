"""The settings of `embed`, `evaluate`, `analyze` and `predict`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from retlab.config.common import ClusterSettings, PrepareSettings, TrackingSettings
from retlab.config.features import FeatureSettings
from retlab.config.section import Device, FeaturePrecision, OpenFraction, Section, Seed, Several
from retlab.config.settings import AugmentSettings, FrequencySettings

ScoredPart = Literal["test", "validation", "cross-validation"]
ShiftKind = Literal["blur", "dim", "tint", "compress", "crop"]


class OverlapSettings(Section):
    """Who counts as seen before, for every command that scores."""

    separate_patient_ids: bool = False
    """Each source numbers its patients apart, so an equal ID in two of them is not one person."""
    allow_pretraining_overlap: bool = False
    """Also score patients whom an encoder saw without their labels. The report then counts them."""


class EmbedSettings(Section):
    """The settings of `embed`."""

    prepare: PrepareSettings = PrepareSettings()
    features: FeatureSettings = FeatureSettings()
    cluster: ClusterSettings = ClusterSettings()


class SimilarSettings(EmbedSettings):
    """The settings of `similar`."""

    neighbours: PositiveInt = 8
    """How many alike photographs are shown for each."""


class SplitSettings(Section):
    """Who trains, validates and tests."""

    folds: Annotated[int, Field(ge=2)] = 5
    """Folds, where there is no official test split."""
    validation: Annotated[float, Field(ge=0.05, le=0.5)] = 0.2
    """Share of training that is held out, where there is no official validation split. Rounded to 1/n."""
    score_on: ScoredPart = "test"
    """For choosing among settings, `validation` and `cross-validation` leave the test photographs unread."""


class ProbeSettings(Section):
    """The linear probe and its threshold."""

    c_grid: Annotated[Several[PositiveFloat], Field(min_length=1)] = (1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100)
    """The inverse strengths of the L2 penalty to choose from."""
    specificity: OpenFraction | None = None
    """The specificity at which sensitivity is reported. Unset, 0.9, or 0.85 for REFUGE."""
    views: NonNegativeInt = 0
    """Augmented copies of each training photograph that are fitted beside it."""


class FinetuneSettings(Section):
    """Fine-tuning's optimiser and stopping rule."""

    epochs: PositiveInt = 20
    """The most passes over the training photographs."""
    patience: PositiveInt = 5
    """Stop after this many epochs without a better validation score."""
    batch_size: PositiveInt = 16
    """Photographs per step, over all workers. An epoch's remainder is spread over its steps."""
    lora_rank: NonNegativeInt = 0
    """Above zero, train only LoRA adapters of this rank, and the head."""
    lr: PositiveFloat | None = None
    """The peak rate of the encoder's last block. Unset, 2e-5, or 3e-4 with LoRA."""
    head_lr: PositiveFloat = 1e-4
    """The head's peak rate."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Factor on the rate for each block further from the output."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's, on the encoder's matrices."""
    balance: bool = True
    """Weigh skewed classes equally, as the probe does."""
    workers: PositiveInt = 1
    """Training processes, each with a GPU where there are any."""

    @property
    def encoder_lr(self) -> float:
        return self.lr or (3e-4 if self.lora_rank else 2e-5)

    @model_validator(mode="after")
    def _each_worker_has_a_photograph(self) -> Self:
        if self.batch_size % self.workers:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of workers ({self.workers})")
        return self


class SegmentSettings(Section):
    """The training of segmentation heads."""

    steps: PositiveInt | None = None
    """Training steps. Unset, 500 for each class."""
    batch_size: PositiveInt = 8
    """Tiles per step, over all workers."""
    tile: Annotated[int, Field(ge=32, multiple_of=16)] = 96
    """A tile's side, in pixels."""
    lr: PositiveFloat = 6e-3
    """The peak rate."""
    channels: Annotated[int, Field(ge=2)] = 16
    """The decoder's width at full resolution."""
    field_width: Annotated[int, Field(ge=32, le=4096)] | None = None
    """Each field of view is scaled to this many pixels. Unset, the median of the stored photographs."""
    missing_masks: Literal["auto", "empty", "unknown"] = "auto"
    """Whether a photograph with no mask file of a finding has none of it, or is left out for it. `auto` goes by the
    class's name, or stops."""
    random_weights: bool = True
    """Also train the heads on the first encoder with random weights, to show what pre-training adds."""
    workers: PositiveInt = 1
    """Training processes, each with a GPU where there are any."""

    @model_validator(mode="after")
    def _each_worker_has_a_tile(self) -> Self:
        if self.batch_size % self.workers:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of workers ({self.workers})")
        return self


class MildAugmentSettings(AugmentSettings):
    """Augmentation of labelled photographs."""

    min_scale: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Smallest crop, as a share of the area. A smaller one can cut away what the label names."""


class FewShotSettings(Section):
    """The budgets of few-shot probes."""

    fractions: Several[OpenFraction] = (0.05, 0.1, 0.2)
    """Shares of the training labels."""
    per_class: Several[PositiveInt] = ()
    """Numbers of training labels for each class."""
    seeds: PositiveInt = 5
    """Subsets at each budget."""


class ZeroShotSettings(Section):
    """Zero-shot's prompts."""

    prompts: str | dict[str, str] | None = None
    """A prompt file for every task, or one for each by its name. Unset, the built-in ones."""


class KnnSettings(Section):
    """The neighbours' vote."""

    neighbours: PositiveInt = 20
    """How many training photographs vote."""
    temperature: PositiveFloat = 0.07
    """A vote weighs exp(similarity / temperature)."""


class AttentiveSettings(Section):
    """The attentive probe."""

    queries: PositiveInt = 4
    """Each pools the patch tokens in its own way."""
    epochs: PositiveInt = 10
    """Passes over the training photographs. A small set gets more, up to 200 steps."""
    lr: PositiveFloat = 3e-3
    """The first rate."""
    weight_decay: NonNegativeFloat = 0.1
    """AdamW's."""


class AdapterSettings(Section):
    """The adapters of a zero-shot classifier, and prompt tuning. `few_shot` has their budgets."""

    clip_weight: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of CLIP-Adapter's own features. At 0 it is zero-shot."""
    tip_alpha: Annotated[Several[NonNegativeFloat], Field(min_length=1)] = (1, 0.3, 3, 10, 30)
    """The weights of Tip-Adapter's cache to choose from. At 0 it is zero-shot."""
    tip_beta: Annotated[Several[Annotated[float, Field(gt=0, le=40)]], Field(min_length=1)] = (5, 1, 15, 40)
    """The sharpnesses of that cache to choose from."""
    fundus_weight: Annotated[float, Field(ge=0, le=1)] = 1
    """The share of FundusAdapter's own logits. At 0 it is zero-shot."""
    steps: PositiveInt = 100
    """An adapter's training steps, each on up to 256 photographs."""
    lr: PositiveFloat = 1e-3
    """An adapter's first rate."""
    prompt_steps: NonNegativeInt = 30
    """Prompt tuning's steps. With 0 it is zero-shot, with the first template."""
    prompt_lr: PositiveFloat = 0.02
    """Its first rate, as a share of the deviation of the template's word vectors."""


def _all_shifts(value: Any) -> Any:
    return get_args(ShiftKind) if value == "all" else value


class ShiftSettings(Section):
    """Scoring each fitted head on test photographs that are made worse."""

    kinds: Annotated[Several[ShiftKind], BeforeValidator(_all_shifts)] = ()
    """Any of `blur`, `dim`, `tint`, `compress` and `crop`, or `all`."""
    strengths: Annotated[Several[Annotated[int, Field(ge=1, le=3)]], Field(min_length=1)] = (1, 2, 3)
    """From 1, which is slight, to 3."""


class ReportSettings(Section):
    """Intervals and subgroups."""

    draws: Annotated[int, Field(ge=100)] = 10_000
    """Bootstrap draws."""
    subgroups: Several[str] = ()
    """Manifest columns by which to break the results down."""
    vector_scaling: bool = False
    """Also calibrate with a scale and a bias for each class, beside the temperature."""
    abstention: bool = False
    """Also report the error when the least certain photographs are declined."""


class EvaluationTracking(Section):
    """What an evaluation logs to MLflow."""

    experiment: Annotated[str, Field(min_length=1)] = "retlab"
    """The MLflow experiment."""
    predictions: bool = False
    """Also log `predictions.parquet`, which holds file names and patient IDs."""


class EvaluateSettings(OverlapSettings, EmbedSettings):
    """The settings of `evaluate`."""

    seed: Seed = 0
    """Decides the folds, subsets, augmentations and bootstrap draws."""
    splits: SplitSettings = SplitSettings()
    probe: ProbeSettings = ProbeSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    segment: SegmentSettings = SegmentSettings()
    augment: MildAugmentSettings = MildAugmentSettings()
    few_shot: FewShotSettings = FewShotSettings()
    zero_shot: ZeroShotSettings = ZeroShotSettings()
    knn: KnnSettings = KnnSettings()
    attentive: AttentiveSettings = AttentiveSettings()
    adapters: AdapterSettings = AdapterSettings()
    shift: ShiftSettings = ShiftSettings()
    report: ReportSettings = ReportSettings()
    tracking: EvaluationTracking = EvaluationTracking()

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result. The others may change when an evaluation is resumed."""
        alone = self.model_copy(update={"segment": self.segment.model_copy(update={"workers": 1})})
        return alone.recorded({"features": {"device"}, "finetune": {"workers"}, "tracking": True, "cluster": True})


class AnalysisSettings(Section):
    """The analyses of tokens and layers."""

    pictures: NonNegativeInt = 4
    """Photographs whose attention is drawn. With none, the report shows no photograph."""
    ridge: PositiveFloat = 1e-3
    """The penalty of the decodability fits, for each token and on z-scored inputs."""
    draws: Annotated[int, Field(ge=100)] = 10_000
    """Bootstrap draws."""


class AnalyzeSettings(OverlapSettings, EmbedSettings):
    """The settings of `analyze`."""

    seed: Seed = 0
    """Decides the folds, random tokens and bootstrap draws."""
    analysis: AnalysisSettings = AnalysisSettings()
    splits: SplitSettings = SplitSettings()
    frequency: FrequencySettings = FrequencySettings()
    tracking: TrackingSettings = TrackingSettings()

    def decisive(self) -> dict[str, Any]:
        return self.recorded({"features": {"device"}, "tracking": True, "cluster": True})


class PredictSettings(Section):
    """The settings of `predict`."""

    device: Device = "auto"
    """`cpu`, `cuda`, `mps` or `auto`, as for `train.device`."""
    precision: FeaturePrecision | None = None
    """Unset, the evaluation's `features.precision`."""
    heatmap_classes: Several[Annotated[str, BeforeValidator(str)]] = ()
    """The classes to draw. Unset, the positive class of a binary task, or else those that are predicted."""
    without_ray: NonNegativeInt = 256
    """Up to this many photographs are predicted without starting Ray."""
    cluster: ClusterSettings = ClusterSettings()
