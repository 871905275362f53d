"""The published encoders: where their weights are, how the files are laid out, and what they were trained on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from retlab.encoders.preprocessing import Preprocessing


@dataclass(frozen=True)
class Published:
    description: str
    licence: str
    architecture: str  # timm's name, or open_clip's
    repository: str | None = None  # on the Hugging Face hub
    file: str = "model.safetensors"
    page: str = ""  # where to get a file that isn't on the hub
    layout: Literal["timm", "transformers", "openai-clip"] = "timm"
    under: str | None = None  # the key of the checkpoint that holds the tensors
    prefixes: tuple[str, ...] = ()  # stripped from names, in this order
    drop: tuple[str, ...] = ()  # the only tensors that may go unused
    model_args: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing = Preprocessing()


CLIP_STATISTICS = Preprocessing(mean=(0.48145466, 0.4578275, 0.40821073), std=(0.26862954, 0.26130258, 0.27577711))

CATALOGUE = {
    "dinov2-small": Published(
        "DINOv2 ViT-S/14",
        "Apache 2.0",
        "vit_small_patch14_dinov2",
        "facebook/dinov2-small",
        layout="transformers",
        drop=("embeddings.mask_token",),
    ),
    "dinov2-base": Published(
        "DINOv2 ViT-B/14 with four registers",
        "Apache 2.0",
        "vit_base_patch14_reg4_dinov2",
        "timm/vit_base_patch14_reg4_dinov2.lvd142m",
    ),
    "ret-clip": Published(
        "RET-CLIP ViT-B/16, image side only",
        "See its repository",
        "vit_base_patch16_clip_quickgelu_224",
        page="https://github.com/sStonemason/RET-CLIP",
        layout="openai-clip",
        prefixes=("module.", "visual."),
        drop=("bert.*", "text_projection*", "logit_scale*", "global_feature_mapping*", "*_feature_mapping*"),
        preprocessing=replace(CLIP_STATISTICS, fit="stretch"),
    ),
}
