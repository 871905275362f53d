"""The encoder from which a run starts."""

from __future__ import annotations

from typing import Any

import torch

from retlab.config.settings import PretrainSettings
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.loading import load_encoder
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import UserError
from retlab.pretraining.autoencoder import can_see_patches_alone


def starting_encoder(settings: PretrainSettings, size_setting: str = "model.image_size") -> TimmEncoder:
    model = settings.model
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        encoder = load_encoder(
            model.encoder, image_size=model.image_size, pretrained=model.pretrained, model_args=model.encoder_args
        )
    encoder = vit_alone(encoder)  # a run goes on from an earlier one's ViT, and learns its own views
    if not isinstance(encoder, TimmEncoder) or not can_see_patches_alone(encoder.model):
        raise UserError(f"model.encoder must be a plain ViT (timm's VisionTransformer), and '{model.encoder}' isn't.")
    patch_size = patch_size_of(encoder)
    if model.image_size % patch_size or model.image_size < 2 * patch_size:
        raise UserError(f"{size_setting} ({model.image_size}) must be two or more whole patches of {patch_size}.")
    encoder.preprocessing = Preprocessing(
        model.image_size, mean=encoder.preprocessing.mean, std=encoder.preprocessing.std
    )
    encoder.projection = None
    return encoder


def patch_size_of(encoder: Encoder) -> int:
    vit: Any = encoder.model
    return int(vit.patch_embed.patch_size[0])
