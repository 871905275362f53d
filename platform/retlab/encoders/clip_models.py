"""CLIP models that open_clip loads."""

from __future__ import annotations

import functools
import logging
import pickle
import warnings
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor, nn

from retlab.encoders.encoder import Encoder
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.text_towers import TunableText
from retlab.errors import UserError, import_extra, some_of
from retlab.io.storage import Location

FITS: dict[str, Any] = {"shortest": "crop", "longest": "pad", "squash": "stretch"}
PREPROCESS_KEYS = ("mean", "std", "interpolation", "resize_mode")


def from_open_clip(name: str, source: str, path: Location | None, size: int | None, remedy: str = "") -> Encoder:
    """`source` is `MODEL/TAG`, `hf-hub:REPOSITORY` or `local-dir:FOLDER`. `path` is a folder, or MODEL's weights."""
    open_clip: Any = import_extra("open_clip", "clip")
    model_name, _, tag = (source, "", "") if ":" in source else source.partition("/")
    preprocess = None
    if path is not None:
        if not path.is_local or not path.exists():
            raise UserError(f"There is no local file or folder {path}. open_clip reads only from this machine's disk.")
        if path.is_file() and ":" not in model_name:
            preprocess = _preprocess_of_file(open_clip, model_name, tag, path)
        model_name, tag = (f"local-dir:{path}", "") if path.is_dir() else (model_name, path.uri)
        if ":" in model_name and tag:
            raise UserError(f"'{name}' needs the folder that holds open_clip_config.json and the weights, not a file.")
    logging.getLogger("open_clip").setLevel(logging.ERROR)
    try:
        model = open_clip.create_model(
            model_name, tag or None, force_image_size=size, force_preprocess_cfg=preprocess, require_pretrained=True
        ).eval()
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

    trunk, projection = _split_at_projection(model.visual)
    tower = _TextTower(model)
    text = TunableText.of(lambda sentence: tokenizer()([sentence]), lambda: tower, model.logit_scale.exp().item())
    return Encoder(name, trunk, preprocessing, projection, text)


class _TextTower(nn.Module):
    """The model without its image side, to send to another process."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        model.visual = None
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        embedded: Tensor = self.model.encode_text(ids)
        return embedded


def _preprocess_of_file(open_clip: Any, model: str, tag: str, file: Location) -> dict[str, Any]:
    """Weights don't say how their images were normalised, and open_clip would assume OpenAI's way."""
    if not tag and (config := file.parent / "open_clip_config.json").is_file():
        about = config.read_json()
        if about.get("model_cfg") == open_clip.get_model_config(model):
            return {key: value for key, value in about.get("preprocess_cfg", {}).items() if key in PREPROCESS_KEYS}
    tags = open_clip.list_pretrained_tags_by_model(model) if model in dict(open_clip.list_pretrained()) else []
    if tag and not open_clip.get_pretrained_cfg(model, tag):
        raise UserError(f"open_clip has no tag '{tag}' for {model}. It has: {some_of(tags)}.")
    configs = [open_clip.get_pretrained_cfg(model, one) for one in ([tag] if tag else tags)]
    ways = Counter(tuple((key, config[key]) for key in PREPROCESS_KEYS) for config in configs)
    if len(ways) != 1:
        remedy = f"Name yours, as in open_clip:{model}/TAG@FILE: {some_of(tags)}" if tags else "Give its folder instead"
        warnings.warn(f"The usual preprocessing is assumed for {file}, and may be wrong. {remedy}.", stacklevel=1)
    return dict(ways.most_common(1)[0][0]) if ways else {}


def _split_at_projection(visual: Any) -> tuple[nn.Module, nn.Module]:
    if isinstance(getattr(visual, "proj", None), nn.Parameter):
        projection = nn.Linear(visual.proj.shape[0], visual.proj.shape[1], bias=False)
        projection.weight.data, visual.proj = visual.proj.data.T.contiguous(), None
        return visual, projection
    if hasattr(visual, "trunk") and not hasattr(visual.head, "pool"):
        return visual.trunk, visual.head
    return visual, nn.Identity()  # attention pooling, whose projection can't be taken apart from it
