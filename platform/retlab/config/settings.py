"""The settings of pre-training, with their limits. The defaults are the RetMAE paper's (Lee et al., ICLR 2026)."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from retlab.config.common import ClusterSettings, PrepareSettings, TrackingSettings
from retlab.config.lesions import LesionSettings
from retlab.config.section import NAME, Device, Fraction, Name, OpenFraction, Precision, Section, Seed, Several
from retlab.io.records import fingerprint
from retlab.plugins import load_plugin, loaded

Bound = Literal["donsker-varadhan", "infonce"]
# Settings under `train` that say how a run is carried out, and don't decide its result.
OPERATION = {"workers", "cpus_per_worker", "device", "checkpoint_every", "keep_checkpoints", "probes"}
OPERATION |= {"max_failures", "max_bad_steps", "views_on_device", "compile", "gpu_memory"}
LESION_STEPS_PER_STEP = 15


class ModelSettings(Section):
    """The encoder, its input, and the sizes of the other networks."""

    encoder: str = "dinov2-base"
    """The ViT to start from: a built-in name, a run folder, `timm:NAME` or `NAME@PATH`."""
    pretrained: bool = True
    """False starts from random weights, with no download."""
    encoder_args: dict[str, Any] = {}
    """Arguments for `timm.create_model`, for a `timm:` encoder or random weights."""
    image_size: PositiveInt = 224
    """Side of the square input. A multiple of the patch size."""
    mask_ratio: OpenFraction = 0.8
    """Share of patches hidden from the student."""
    decoder_depth: PositiveInt = 8
    """Decoder blocks."""
    decoder_width: Annotated[int, Field(gt=0, multiple_of=4)] = 512
    """Decoder width."""
    decoder_heads: PositiveInt = 16
    """Decoder attention heads."""
    critic_width: PositiveInt = 1024
    """Hidden units of each critic."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.decoder_width % self.decoder_heads:
            raise ValueError(f"decoder_width {self.decoder_width} must be a multiple of decoder_heads")
        return self


class AugmentSettings(Section):
    """How training images are augmented."""

    rotation: Annotated[float, Field(ge=0, le=180)] = 10
    """Largest rotation, in degrees either way."""
    min_scale: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Smallest crop, as a share of the area."""
    max_aspect: Annotated[float, Field(ge=1, le=4)] = 4 / 3
    """Largest ratio of a crop's sides."""
    flip: Fraction = 0.5
    """Chance of a horizontal flip."""
    brightness: Fraction = 0.3
    """Brightness is multiplied by 1 ± this."""
    contrast: Fraction = 0.3
    """Contrast is multiplied by 1 ± this."""
    saturation: Fraction = 0.3
    """Saturation is multiplied by 1 ± this."""


class FrequencySettings(Section):
    """The filter that scores each token's fine detail."""

    cutoff: PositiveFloat = 14.0470
    """Butterworth cutoff, in cycles per image."""
    order: Annotated[int, Field(ge=1, le=20)] = 2
    """Butterworth order."""
    fov_threshold: Fraction = 0.0869
    """A pixel is inside the field of view above this share of the largest grey."""
    fov_sigma: PositiveFloat = 10.1332
    """Blur of the field of view, in pixels at 224."""
    boundary: Fraction = 0.6701
    """The map is zero where the soft field of view is at most this."""
    blur_sigma: PositiveFloat = 0.5185
    """Blur of the green channel, in pixels at 224."""
    blur_radius: NonNegativeInt = 1
    """Radius of that blur, in pixels at 224."""
    ratio: Annotated[float, Field(gt=0, le=1)] = 0.25
    """Share of tokens that count as high-frequency."""


class TermSettings(Section):
    """One term of the loss."""

    objective: str
    weight: NonNegativeFloat = 1
    start: Annotated[float, Field(ge=0, lt=1)] = 0  # the share of the run before it starts
    options: dict[str, Any] = {}

    def code(self) -> str | None:
        """A digest of the user's file that defines it, without comments and layout. None for an installed one."""
        module = loaded.get(getattr(load_plugin(self.objective), "__module__", ""))
        return fingerprint(ast.unparse(ast.parse(Path(str(module.__file__)).read_bytes()))) if module else None


class TeacherSettings(Section):
    """One frozen encoder whose features the student learns."""

    encoder: Annotated[str, Field(min_length=1)]
    view: Literal["whole", "disc"] = "whole"
    weight: NonNegativeFloat = 1


class LossSettings(Section):
    """The terms of the loss, and their weights."""

    reconstruction_weight: NonNegativeFloat = 1
    """Weight of reconstruction. Zero runs no decoder."""
    hmi_weight: NonNegativeFloat = 0.1
    """Weight of HighFreqMI. Zero runs no scoring and no teacher."""
    hmi_start: Annotated[float, Field(ge=0, lt=1)] = 0.4
    """Share of the run before HighFreqMI starts."""
    hmi_second_image: bool = False
    """Show HighFreqMI's teacher another augmentation than the student's."""
    teacher_momentum: Fraction = 0.994
    """The teacher's first momentum. It rises to 1 along a cosine."""
    aux_weight: NonNegativeFloat = 0
    """Weight of the auxiliary term."""
    aux_encoder: str = "start"
    """The frozen encoder of that term. `start` is the starting encoder."""
    aux_image_size: PositiveInt | None = None
    """That encoder's image size. Unset, its own, or `model.image_size` for `start`."""
    aux_form: Literal["mine", "regression"] = "mine"
    """`mine` is the paper's critic. `regression` predicts that encoder's features by least squares."""
    patch_weight: NonNegativeFloat = 0
    """Weight of predicting the starting encoder's patch tokens. It doubles a step's work."""
    blocks_weight: NonNegativeFloat = 0
    """Weight of predicting the starting encoder's [CLS] after each of its later blocks."""
    blocks_share: Annotated[float, Field(gt=0, le=1)] = 0.75
    """Share of its blocks, counted from the last, that are predicted."""
    lesions_weight: NonNegativeFloat = 0
    """Weight of finding [synthetic lesions](lesions.md), planted in the student's image."""
    lesions_amount_factor: NonNegativeFloat = 0
    """Above 0, [CLS] also tells how much of each kind was planted, at this many times that weight."""
    lesions_share: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Share of images that get lesions."""
    start_views_weight: NonNegativeFloat = 0
    """Weight of predicting the features of the starting ViT's [joined views](pretraining.md#joined-views)."""
    start_views_components: PositiveInt = 128
    """How many principal components of those features are predicted."""
    start_views_whitening: Fraction = 0.5
    """How far they are evened out, from 0 to 1, so that the strongest don't drown the rest."""
    teachers: dict[Name, TeacherSettings] = {}
    """[Encoders to learn from](pretraining.md#learning-from-other-encoders), each with `encoder`, `view`, `weight`."""
    bound: Bound = "donsker-varadhan"
    """The bound on mutual information: `donsker-varadhan` (equation 3) or `infonce` (per row)."""
    standardise_pairs: bool = False
    """Z-score the critics' inputs over the batch, so that slight differences count."""
    normalise_targets: bool = True
    """Give each target patch zero mean and unit variance."""
    custom: dict[str, TermSettings] = {}
    """[Your own objectives](pretraining.md#your-own-objective), each with `objective`, `weight`, `start`, `options`."""

    @field_validator("custom", mode="before")
    @classmethod
    def _holds_named_terms(cls, terms: Any) -> Any:
        for name, term in terms.items() if isinstance(terms, dict) else [("NAME", None)]:
            is_taken = name in (*cls().terms(), "total") or str(name).split("_")[0] == "teacher"
            if is_taken or not re.fullmatch(NAME, str(name)):
                raise ValueError(f"'{name}' can't name a term. Use letters and digits, and no built-in term's name")
            if not isinstance(term, TermSettings) and not (isinstance(term, dict) and "objective" in term):
                raise ValueError(f"name the term's class, as in loss.custom.{name}.objective=module:Class")
        return terms

    @field_validator("teachers", mode="before")
    @classmethod
    def _holds_named_teachers(cls, teachers: Any) -> Any:
        for name, teacher in teachers.items() if isinstance(teachers, dict) else [("NAME", None)]:
            if not isinstance(teacher, TeacherSettings) and not (isinstance(teacher, dict) and "encoder" in teacher):
                raise ValueError(f"name the teacher's encoder, as in loss.teachers.{name}.encoder=dinov2-base")
        return teachers

    @model_validator(mode="after")
    def _has_a_term_from_the_first_step(self) -> Self:
        if not any(term.weight and not term.start for term in self.terms().values()):
            raise ValueError("with reconstruction_weight at zero, another term must be on from the first step")
        return self

    def terms(self) -> dict[str, TermSettings]:
        """By their names in the log. The order decides their random weights."""
        built_in = {
            "reconstruction": (self.reconstruction_weight, 0.0),
            "hmi": (self.hmi_weight, self.hmi_start),
            "aux": (self.aux_weight, 0.0),
            "patch": (self.patch_weight, 0.0),
            "blocks": (self.blocks_weight, 0.0),
            "lesions": (self.lesions_weight, 0.0),
            "start_views": (self.start_views_weight, 0.0),
        }
        terms = {name: TermSettings(objective=name, weight=w, start=start) for name, (w, start) in built_in.items()}
        for name, teacher in sorted(self.teachers.items()):
            options = teacher.model_dump(exclude={"weight"})
            terms[f"teacher_{name}"] = TermSettings(objective="teacher", weight=teacher.weight, options=options)
        return terms | dict(sorted(self.custom.items()))

    def last_start(self) -> float:
        """The share of the run after which every term is on. One without weight counts, so that trials agree."""
        return max(term.start for term in self.terms().values())


class OptimizerSettings(Section):
    """The rates and weight decay of AdamW, and of Muon."""

    lr: PositiveFloat = 3e-4
    """The encoder's peak rate."""
    head_lr: PositiveFloat | None = None
    """The peak rate of the decoder and critics. Unset, it is `lr`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Factor on the rate for each encoder layer further from the output."""
    muon_factor: NonNegativeFloat = 0
    """Above 0, the matrices of the encoder's blocks follow Muon and not AdamW, at this many times their rate."""
    frozen_share: Annotated[float, Field(ge=0, lt=1)] = 0
    """Share of the encoder's first blocks that never train. The patch embedding is frozen with them."""
    freeze_encoder: Annotated[float, Field(ge=0, lt=1)] = 0
    """Share of the run in which the encoder is frozen."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the steps over which a rate rises."""
    first_lr_factor: Fraction = 1 / 300
    """The first rate, as a share of the peak."""
    last_lr_factor: Fraction = 1 / 30
    """The last rate, as a share of the peak."""
    first_weight_decay: NonNegativeFloat = 1e-5
    """Weight decay at the first step."""
    last_weight_decay: NonNegativeFloat = 0.01
    """Weight decay at the last step."""
    clip_norm: PositiveFloat = 3
    """Largest gradient norm."""


class TrainSettings(Section):
    """A run's length and batch, and how it is carried out."""

    epochs: PositiveInt | Literal["auto"] = 100
    """Passes over the photographs. `auto` [suits the data and the hardware](pretraining.md#how-long-it-takes)."""
    steps: PositiveInt | None = None
    """Optimiser steps. Overrides `epochs`."""
    use_held_out: bool = False
    """Also train on photographs of the validation and test splits."""
    data_fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """Train on this random share. With one seed, a larger share includes a smaller one."""
    oversampling: Annotated[int, Field(ge=1, le=4)] = 1
    """Crop from a photograph of this many times `model.image_size`, so that small crops stay sharp."""
    batch_size: PositiveInt = 768
    """Photographs per step, over all workers."""
    accumulation: PositiveInt = 1
    """Passes into which each step's batch is split."""
    gpu_memory: PositiveFloat | None = None
    """GiB that a worker may use of its GPU. `accumulation` is raised until a pass fits. Unset, all of it."""
    workers: PositiveInt | None = None
    """Training processes. Unset, one for each GPU that the cluster can have, or one on CPUs."""
    cpus_per_worker: PositiveInt | None = None
    """Threads of each worker. Unset, they suit the machine."""
    device: Device = "auto"
    """`cpu`, `cuda`, `mps` for Apple's GPU, or `auto` for `cuda` where the cluster has or can start GPUs."""
    precision: Precision = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on a GPU, else float32."""
    views_on_device: bool = False
    """Augment and score on the trainer's device. Planted lesions keep the augmentation on the CPUs."""
    compile: bool = False
    """Use `torch.compile`, once for each phase of the run."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """Checkpoints that are kept."""
    probes: PositiveInt = 4
    """With --eval, the most checkpoints that are probed."""
    max_failures: NonNegativeInt = 3
    """Restarts after a lost worker, counted since the last checkpoint."""
    max_bad_steps: PositiveInt = 10
    """The run stops after this many steps in a row that aren't finite."""


class ExportSettings(Section):
    """Which weights leave the run."""

    ema: bool = False
    """Export the teacher, a moving average of the student. Without HighFreqMI there is none."""
    blend: Fraction = 0
    """Share of the starting weights in the exported ones."""
    other_blends: Several[Fraction] = ()
    """Shares that are also probed after the last step, with --eval or in a search."""


class JoinedViewSettings(Section):
    """Further views of a photograph, which join the ViT at the end of a run."""

    join: bool = False
    """Make `RUN/encoder` read several blocks, the optic disc, and a lesion network that the run also trains."""
    textures: bool = False
    """Also look closely at the macula, and read each view's texture: the covariance of its patch tokens."""
    train_vit: bool = True
    """False leaves the ViT as it starts, and its training settings unused."""
    seed: Seed | None = None
    """Decides the views and their lesion network. If it is set, runs with other seeds share one cached teacher."""
    lesion_steps: PositiveInt = 1500
    """The lesion network's steps, but at most 15 for each of `train.steps`, if that is set."""
    lesion_width: Annotated[int, Field(ge=2)] = 32
    """Channels of its convolutions."""
    features: PositiveInt = 768
    """How many features the views are mixed into."""

    @model_validator(mode="after")
    def _something_is_learnt(self) -> Self:
        if not self.join and not self.train_vit:
            raise ValueError("with both join and train_vit false, a run would learn nothing")
        return self


class PretrainSettings(Section):
    """All the settings of a pre-training run."""

    seed: Seed = 0
    """Decides the random weights, order, augmentation and masks."""
    separate_patient_ids: bool = False
    """Each source numbers its patients apart, so an equal ID in two of them is not one person."""
    allow_pretraining_overlap: bool = False
    """Let --eval score patients whom the start or a teacher saw without their labels."""
    prepare: PrepareSettings = PrepareSettings()
    model: ModelSettings = ModelSettings()
    augment: AugmentSettings = AugmentSettings()
    frequency: FrequencySettings = FrequencySettings()
    lesions: LesionSettings = LesionSettings()
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    train: TrainSettings = TrainSettings()
    export: ExportSettings = ExportSettings()
    views: JoinedViewSettings = JoinedViewSettings()
    tracking: TrackingSettings = TrackingSettings()
    cluster: ClusterSettings = ClusterSettings()

    @model_validator(mode="after")
    def _batch_splits_evenly(self) -> Self:
        train = self.train
        if train.batch_size % (train.accumulation * (train.workers or 1)):
            raise ValueError(
                f"train.batch_size ({train.batch_size}) must be a multiple of "
                f"train.workers ({train.workers or 1}) times train.accumulation ({train.accumulation})"
            )
        loss = self.loss
        teachers = [teacher.weight for teacher in loss.teachers.values()]
        compares_photographs = any(
            [loss.hmi_weight, loss.aux_weight, loss.blocks_weight, loss.start_views_weight, *teachers]
        )
        if compares_photographs and train.batch_size < 2 * train.accumulation:
            raise ValueError("this loss needs two photographs in each pass, to compare them: raise train.batch_size")
        return self

    @property
    def lesion_steps(self) -> int:
        """A trial run of a few steps stays short."""
        if self.views.train_vit and self.train.steps:
            return min(self.views.lesion_steps, LESION_STEPS_PER_STEP * self.train.steps)
        return self.views.lesion_steps

    @property
    def learns_views(self) -> bool:
        return self.views.join or self.loss.start_views_weight > 0

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result. The others may change when a run is resumed."""
        tree = self.recorded({"train": OPERATION, "tracking": True, "cluster": True})
        for name, term in self.loss.custom.items():
            tree["loss"]["custom"][name]["code"] = term.code()
        if self.loss.lesions_weight or self.learns_views:
            tree["lesions"] = self.lesions.decisive()
        return tree
