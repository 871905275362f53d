"""CLIP models that open_clip loads."""

from __future__ import annotations

import functools
import logging
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from retlab.encoders.encoder import Encoder, TextSide
from retlab.encoders.preprocessing import Preprocessing
from retlab.errors import UserError, import_extra
from retlab.storage import Location

FITS: dict[str, Any] = {"shortest": "crop", "longest": "pad", "squash": "stretch"}


def from_open_clip(name: str, source: str, path: Location | None, size: int | None, remedy: str = "") -> Encoder:
    """`source` is `MODEL/TAG`, `hf-hub:REPOSITORY` or `local-dir:FOLDER`. `path` is a folder, or MODEL's weights."""
    open_clip: Any = import_extra("open_clip", "clip")
    model_name, _, tag = (source, "", "") if ":" in source else source.partition("/")
    if path is not None:
        if not path.is_local or not path.exists():
            raise UserError(f"There is no local file or folder {path}. open_clip reads only from this machine's disk.")
        model_name, tag = (f"local-dir:{path}", "") if path.is_dir() else (model_name, path.uri)
        if ":" in model_name and tag:
            raise UserError(f"'{name}' needs the folder that holds open_clip_config.json and the weights, not a file.")
    logging.getLogger("open_clip").setLevel(logging.ERROR)
    try:
        model = open_clip.create_model(model_name, tag or None, force_image_size=size, require_pretrained=True).eval()
    except pickle.UnpicklingError as error:
        raise UserError(f"The weights of '{name}' aren't plain tensors. Unpickling them could run code.") from error
    except Exception as error:  # open_clip and the hub client raise many kinds; a strict load names the tensors
        raise UserError(f"open_clip can't load '{name}': {str(error)[:800]}\n{remedy}".strip()) from error

    config = model.visual.preprocess_cfg
    sides = set(np.atleast_1d(config["size"]).tolist())
    if len(sides) > 1:
        raise UserError(f"'{name}' takes images of {config['size']}, and retlab gives only square ones.")
    interpolation = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"
    preprocessing = Preprocessing(
        sides.pop(), FITS[config["resize_mode"]], 1, interpolation, tuple(config["mean"]), tuple(config["std"])
    )
    tokenizer = functools.cache(lambda: open_clip.get_tokenizer(model_name))

    @torch.inference_mode()
    def embed_text(sentences: Sequence[str]) -> NDArray[np.float32]:
        return np.asarray(model.encode_text(tokenizer()(list(sentences))))

    trunk, projection = _split_at_projection(model.visual)
    return Encoder(name, trunk, preprocessing, projection, TextSide(embed_text, model.logit_scale.exp().item()))


def _split_at_projection(visual: Any) -> tuple[nn.Module, nn.Module]:
    if isinstance(getattr(visual, "proj", None), nn.Parameter):
        projection = nn.Linear(visual.proj.shape[0], visual.proj.shape[1], bias=False)
        projection.weight.data, visual.proj = visual.proj.data.T.contiguous(), None
        return visual, projection
    if hasattr(visual, "trunk") and not hasattr(visual.head, "pool"):
        return visual.trunk, visual.head
    return visual, nn.Identity()  # attention pooling, whose projection can't be taken apart from it
