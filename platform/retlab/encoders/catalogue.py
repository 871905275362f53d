"""The published encoders: where their weights are, how the files are laid out, and what they were trained on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from retlab.encoders.preprocessing import Preprocessing


@dataclass(frozen=True)
class Published:
    """An encoder whose weights others have published."""

    description: str
    licence: str
    architecture: str  # timm's name, or open_clip's
    repository: str | None = None  # on the Hugging Face hub
    file: str = "model.safetensors"
    page: str = ""  # where to get a file that isn't on the hub
    layout: Literal["timm", "transformers", "openai-clip", "flair", "open_clip", "siglip"] = "timm"
    under: str | None = None  # the key of the checkpoint that holds the tensors
    drop: tuple[str, ...] = ()  # the only tensors that may go unused, beside TRAINING_PARTS
    model_args: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing = Preprocessing()
    trained_on: tuple[str, ...] = ()  # public fundus sets, by the name of their layout where there is one

    @property
    def is_vit(self) -> bool:
        """Whether timm builds it as a ViT."""
        return self.architecture.startswith("vit_")


CLIP_STATISTICS = Preprocessing(mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711))
HALF_STATISTICS = Preprocessing(fit="stretch", interpolation="bilinear", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
RESIZED_AND_CROPPED = Preprocessing(fit="crop", crop_share=224 / 256)
FLAIR_INPUT = Preprocessing(512, "pad-corner", interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1))
TRAINING_PARTS = ("head.*", "fc.*", "classifier.*", "pooler.*", "decoder*", "*mask_token", "dino_head.*", "ibot_head.*")
# From their training scripts, less names as common as `cataract`. FLAIR's page links RFMiD to its second version.
SHARED_CORPUS = (
    *("eyepacs", "rfmid", "rfmid2", "odir", "chaksu", "ddr", "g1020", "origa", "drishti", "drions", "hrf", "stare"),
    *("lag", "deepeyenet", "aria", "agar300", "eophtha", "sustech", "jichi", "paraguay", "scardat"),
)
FLAIR_CORPUS = (*SHARED_CORPUS, "idrid", "aptos", "papila", "brset", "airogs", "diaretdb", "jsiec")
SEE_ITS_PAGE = "See its page"


def _retfound(variant: str, about: str, **more: Any) -> Published:
    name = f"RETFound_mae_{variant}"
    return Published(
        f"RETFound MAE ViT-L/16, {about}",
        "CC BY-NC 4.0, gated",
        "vit_large_patch16_224",
        f"YukunZhou/{name}",
        f"{name}.pth",
        under="model",
        preprocessing=RESIZED_AND_CROPPED,
        **more,
    )


def _retfound_dinov2(variant: str, about: str) -> Published:
    name = f"RETFound_dinov2_{variant}"
    return Published(
        f"RETFound DINOv2 ViT-L/14, {about}",
        "CC BY-NC 4.0, gated",
        "vit_large_patch14_dinov2",
        f"YukunZhou/{name}",
        f"{name}.pth",
        under="teacher",
        preprocessing=RESIZED_AND_CROPPED,
    )


CATALOGUE = {
    "dinov2-small": Published(
        "DINOv2 ViT-S/14",
        "Apache 2.0",
        "vit_small_patch14_dinov2",
        "facebook/dinov2-small",
        layout="transformers",
    ),
    "dinov2-base": Published(
        "DINOv2 ViT-B/14 with four registers",
        "Apache 2.0",
        "vit_base_patch14_reg4_dinov2",
        "timm/vit_base_patch14_reg4_dinov2.lvd142m",
    ),
    "vit-imagenet": Published(
        "ViT-B/16, ImageNet",
        "Apache 2.0",
        "vit_base_patch16_224",
        "google/vit-base-patch16-224",
        layout="transformers",
        preprocessing=HALF_STATISTICS,
    ),
    "resnet50": Published(
        "ResNet-50, ImageNet",
        "Apache 2.0",
        "resnet50",
        "timm/resnet50.a1_in1k",
        preprocessing=Preprocessing(fit="crop", crop_share=0.95),
    ),
    "retfound": _retfound("natureCFP", "as published in Nature", trained_on=("eyepacs",)),
    "retfound-meh": _retfound("meh", "Moorfields"),
    "retfound-shanghai": _retfound("shanghai", "Shanghai"),
    "retfound-dinov2": _retfound_dinov2("meh", "Moorfields"),
    "retfound-dinov2-shanghai": _retfound_dinov2("shanghai", "Shanghai"),
    "retfound-green": Published(
        "RETFound-Green ViT-S/14",
        "Non-commercial",
        "vit_small_patch14_reg4_dinov2",
        file="retfoundgreen_statedict.pth",
        page="https://github.com/justinengelmann/RETFound_Green/releases",
        model_args={"global_pool": "avg", "fc_norm": False},
        preprocessing=replace(HALF_STATISTICS, size=392),
        trained_on=("odir", "ddr", "airogs"),
    ),
    "urfound": Published(
        "UrFound ViT-B/16",
        SEE_ITS_PAGE,
        "vit_base_patch16_224",
        "yyyyk/UrFound",
        "urfound_mm.pth",
        under="model",
        drop=("bert_encoder.*", "bert_mlp.*"),
        preprocessing=RESIZED_AND_CROPPED,
        trained_on=(*SHARED_CORPUS, "acrima", "deepdrid"),
    ),
    "retmae-vuno": Published(
        "ViT-B/16 from the RetMAE authors' code",
        "Non-commercial code; no published weights",
        "vit_base_patch16_clip_224",  # for its LayerNorm eps of 1e-5; the arguments make it a plain ViT
        page="a run of that code",
        model_args={"pre_norm": False},
    ),
    "flair": Published(
        "FLAIR ResNet-50 with text",
        "Apache 2.0 (code)",
        "resnet50",
        "jusiro2/FLAIR",
        layout="flair",
        drop=("*.position_ids",),
        preprocessing=FLAIR_INPUT,
        trained_on=FLAIR_CORPUS,
    ),
    "keepfit": Published(
        "KeepFIT ResNet-50 with text",
        SEE_ITS_PAGE,
        "resnet50",
        page="its authors' repository",
        layout="flair",
        drop=("*.position_ids", "attention.*"),
        preprocessing=FLAIR_INPUT,
        trained_on=FLAIR_CORPUS,
    ),
    "biomedclip": Published(
        "BiomedCLIP ViT-B/16 with text",
        "MIT",
        "hf-hub:microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
        "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224",
        layout="open_clip",
    ),
    "openclip": Published(
        "OpenCLIP ViT-H/14 with text",
        "MIT",
        "ViT-H-14/laion2b_s32b_b79k",
        "laion/CLIP-ViT-H-14-laion2B-s32B-b79K",
        layout="open_clip",
    ),
    "siglip": Published(
        "SigLIP ViT-B/16 with text",
        "Apache 2.0",
        "vit_base_patch16_siglip_224",
        "google/siglip-base-patch16-224",
        layout="siglip",
        model_args={"act_layer": "gelu_tanh"},
        preprocessing=replace(HALF_STATISTICS, interpolation="bicubic"),
    ),
    "ret-clip": Published(
        "RET-CLIP ViT-B/16, image side only",
        SEE_ITS_PAGE,
        "vit_base_patch16_clip_quickgelu_224",
        page="https://github.com/sStonemason/RET-CLIP",
        layout="openai-clip",
        drop=("bert.*", "text_projection*", "logit_scale*", "*_feature_mapping*"),
        preprocessing=replace(CLIP_STATISTICS, fit="stretch"),
    ),
}


def with_text() -> list[str]:
    return [name for name, entry in CATALOGUE.items() if entry.layout in ("flair", "open_clip", "siglip")]


def list_encoders() -> dict[str, Published]:
    return dict(CATALOGUE)
