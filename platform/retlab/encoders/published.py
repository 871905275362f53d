"""Building a catalogue entry from its file."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

from torch import nn

from retlab.data.provenance import Provenance
from retlab.encoders import siglip
from retlab.encoders.beside_weights import Configuration
from retlab.encoders.catalogue import CATALOGUE, TRAINING_PARTS, Published
from retlab.encoders.clip_models import from_open_clip
from retlab.encoders.conversion import from_dinov2_registers, from_openai_clip, from_transformers, unprefixed
from retlab.encoders.encoder import Encoder
from retlab.encoders.flair import from_flair
from retlab.encoders.origin import Origin
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.timm_models import from_tensors
from retlab.encoders.weights import Tensors, download, load_strictly, read_tensors, required, without
from retlab.errors import UserError
from retlab.io.storage import Location


def load_published(
    name: str, path: Location | None, pretrained: bool, size: int | None, model_args: dict[str, Any]
) -> Encoder:
    entry = CATALOGUE[name]
    preprocessing = replace(entry.preprocessing, size=size or entry.preprocessing.size)
    if entry.layout == "open_clip":
        remedy = f"Get its files from https://huggingface.co/{entry.repository} and give the encoder as {name}@PATH."
        encoder = from_open_clip(name, entry.architecture, path, size, remedy)
    elif entry.layout == "flair":
        folder = path if path is None or path.is_dir() else path.parent
        encoder = from_flair(name, _tensors(name, entry, path), preprocessing, folder)
    elif not pretrained:
        encoder = from_tensors(name, entry.architecture, _args(entry, preprocessing) | model_args, None, preprocessing)
    else:
        encoder = _on_timm(name, entry, path, size, model_args)
    encoder.origin = Origin(provenance=Provenance(public_sets=entry.trained_on))
    return encoder


def _args(entry: Published, preprocessing: Preprocessing) -> dict[str, Any]:
    return entry.model_args | ({"img_size": preprocessing.size} if entry.is_vit else {})


def _on_timm(
    name: str, entry: Published, path: Location | None, size: int | None, model_args: dict[str, Any]
) -> Encoder:
    tensors, projection, text = _tensors(name, entry, path), None, None
    if entry.layout == "siglip":
        text = siglip.text_side(tensors, name, functools.partial(_beside, name, entry, path, siglip.TOKENIZER))
        tensors = siglip.image_side(tensors, name)
    if "embeddings.cls_token" in tensors:
        tensors = from_transformers(tensors)
    if "register_tokens" in tensors:
        tensors = from_dinov2_registers(tensors, name)
    if entry.layout == "openai-clip":
        weight = required(tensors, "proj", name).T
        projection = nn.Linear(required(tensors, "ln_post.weight", name).numel(), len(weight), bias=False)
        load_strictly(projection, {"weight": weight}, f"{name} (proj)")
        tensors = from_openai_clip(without(tensors, ["proj"]), name)

    width = len(required(tensors, "patch_embed.proj.weight", name)) if entry.is_vit else None
    configuration = Configuration.beside(path, width)
    preprocessing = configuration.preprocessing(entry.preprocessing, size)
    args = _args(entry, preprocessing)
    if width:
        args |= _vit_shape(tensors, name)
        args["num_heads"] = model_args.get("num_heads") or configuration.heads(width, name)
        usual = args.get("act_layer", "gelu")
        if configuration.activation(usual) != usual:
            args["act_layer"] = configuration.activation(usual)
    antialias = entry.layout not in ("transformers", "siglip")  # as each library resamples positions
    encoder = from_tensors(name, entry.architecture, args | model_args, tensors, preprocessing, antialias)
    if width:
        configuration.check_norm(encoder.model.get_submodule("blocks.0.norm1").eps, name)  # type: ignore[arg-type]
    encoder.projection, encoder.text = projection, text
    return encoder


def _tensors(name: str, entry: Published, path: Location | None) -> Tensors:
    if path is None:
        if entry.repository is None:
            raise UserError(f"'{name}' has no download. Get its weights from {entry.page} and give it as {name}@PATH.")
        path = download(name, entry.repository, entry.file)
    elif (path / entry.file).is_file():
        path = path / entry.file
    return without(unprefixed(read_tensors(path, entry.under)), (*TRAINING_PARTS, *entry.drop))


def _beside(name: str, entry: Published, path: Location | None, file: str) -> Location:
    """Another of the files that are published with the weights."""
    if path is None:
        return download(name, str(entry.repository), file)
    return (path if path.is_dir() else path.parent) / file


def _vit_shape(tensors: Tensors, name: str) -> dict[str, Any]:
    patch_embedding = required(tensors, "patch_embed.proj.weight", name)
    width = len(patch_embedding)
    # MAE's fine-tuning, and so RETFound's, takes the mean of the patch tokens, and moves the final norm after it.
    pooling = {"global_pool": "avg", "fc_norm": True} if "fc_norm.weight" in tensors else {}
    return pooling | {
        "patch_size": patch_embedding.shape[-1],
        "embed_dim": width,
        "mlp_ratio": len(required(tensors, "blocks.0.mlp.fc1.weight", name)) / width,
        "depth": 1 + max(int(match[1]) for key in tensors if (match := re.match(r"blocks\.(\d+)\.", key))),
    }
