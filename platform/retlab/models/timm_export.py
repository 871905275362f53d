"""An encoder or a model as a folder that timm opens, and feeds rightly with its own transform."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timm.layers import PatchEmbed
from torch import nn

from retlab.encoders.encoder import Encoder
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.timm_models import CONFIG, TimmEncoder
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter


def write_timm(encoder: Encoder, model: Model | Segmenter | None, folder: Location) -> TimmEncoder:
    """Returns the copy of the encoder that was written, whose preprocessing timm's transform can follow."""
    if isinstance(model, Segmenter):
        raise _refusal("timm can't build a segmenter")
    if not isinstance(encoder, TimmEncoder) or isinstance(encoder.model, LesionNetwork) or (model and model.projected):
        raise _refusal(f"'{encoder.name}' isn't a network that timm can build")
    if encoder.readout != "cls":
        raise _refusal(f"timm can't build the read-out '{encoder.readout}' of '{encoder.name}'")
    if encoder.preprocessing.fit == "field" or (model and model.manifest.prepare.crop_to_field):
        raise _refusal(f"timm's transform can't crop a photograph to its field of view, as '{encoder.name}' needs here")
    if encoder.preprocessing.fit == "pad-corner":
        raise _refusal(f"timm's transform can't pad at the right and the bottom, as '{encoder.name}' needs")

    encoder = replace(encoder, model=copy.deepcopy(encoder.model).cpu())
    if encoder.preprocessing.fit == "pad":
        encoder = _with_black_padding(encoder)
    if model:
        _save_with_classifier(encoder, model, folder)
    else:
        encoder.save(folder)
    return encoder


def _save_with_classifier(encoder: TimmEncoder, model: Model, folder: Location) -> None:
    weight, bias = _calibrated_classifier(model)
    network: Any = encoder.model
    network.reset_classifier(len(bias))
    layer = network.get_classifier()
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        raise _refusal(f"The classifier of '{encoder.name}' isn't one linear layer")
    layer.load_state_dict({"weight": weight.reshape(layer.weight.shape), "bias": bias})
    encoder.save(folder)

    config = (folder / CONFIG).read_json()
    for section in (config, config["model_args"], config["pretrained_cfg"]):
        section["num_classes"] = len(bias)
    config["pretrained_cfg"]["classifier"] = next(name for name, module in network.named_modules() if module is layer)
    (folder / CONFIG).write_json(config | {"label_names": model.manifest.classes or [model.task.name]})


@torch.no_grad()
def _with_black_padding(encoder: TimmEncoder) -> TimmEncoder:
    """timm pads with the mean colour, so the mean becomes black, and the patch embedding subtracts the true one."""
    fit = encoder.preprocessing
    vit: Any = encoder.model
    if any(fit.mean):
        if not isinstance(getattr(vit, "patch_embed", None), PatchEmbed):
            raise _refusal(f"timm's transform can't pad with black, as '{encoder.name}' needs")
        projection = vit.patch_embed.proj
        offset = projection.weight.sum((2, 3)) @ (torch.tensor(fit.mean) / torch.tensor(fit.std))  # [D]
        if projection.bias is not None:
            projection.bias -= offset
        else:  # a CLIP's has no bias, but the positions are added next
            vit.pos_embed[:, -vit.patch_embed.num_patches :] -= offset
    return replace(encoder, preprocessing=replace(fit, mean=(0.0, 0.0, 0.0), crop_share=1))


def _calibrated_classifier(model: Model) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights [outputs, D] and biases, with the z-scoring and the temperature folded in. Binary gets two logits."""
    head, temperature = model.head, model.manifest.temperature
    weight = head.weight / head.std[:, None] / temperature
    bias = head.bias / temperature - head.mean @ weight
    if model.task.kind == "binary":
        weight, bias = np.c_[np.zeros(len(weight)), weight], np.r_[0, bias]
    return torch.tensor(weight.T), torch.tensor(bias)


def _refusal(reason: str) -> UserError:
    return UserError(f"{reason}. Use --format onnx.")
