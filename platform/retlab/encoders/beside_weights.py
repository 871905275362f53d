"""What no tensor shows, read from the files that transformers and timm save beside their weights."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import timm
import torch

from retlab.encoders.preprocessing import Preprocessing
from retlab.errors import UserError
from retlab.io.storage import Location

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
# Of the published ViTs, from tiny to gigantic. Up to ViT-L, a head is 64 wide.
HEADS_BY_WIDTH = {192: 3, 384: 6, 768: 12, 1024: 16, 1152: 16, 1280: 16, 1408: 16, 1536: 24, 1664: 16}
USUAL_HEAD_WIDTH = 64
TIMM_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}  # the other names are alike


@dataclass(frozen=True)
class Configuration:
    """The two files' contents. Either is empty where there is no such file."""

    network: dict[str, Any] = field(default_factory=dict)
    preprocessor: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def beside(cls, weights: Location | None, width: int | None = None) -> Configuration:
        """`weights` is a file or its folder. Files that state another `width` are another network's."""
        if weights is None:
            return cls()
        folder = weights if weights.is_dir() else weights.parent
        network, preprocessor = _read(folder / CONFIG), _read(folder / PREPROCESSOR)
        network = network.get("vision_config", network)
        stated = network.get("hidden_size") or network.get("num_features")
        return cls() if width and stated and stated != width else cls(network, preprocessor)

    def preprocessing(self, usual: Preprocessing, size: int | None) -> Preprocessing:
        """The statistics and the size that the weights were trained with. A `size` that is asked for comes first."""
        timm_config = self.network.get("pretrained_cfg", {})
        mean = self.preprocessor.get("image_mean", timm_config.get("mean", usual.mean))
        std = self.preprocessor.get("image_std", timm_config.get("std", usual.std))
        if self.preprocessor.get("do_normalize") is False:
            mean, std = 0, 1
        mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in (mean, std))
        return replace(usual, size=size or self._size() or usual.size, mean=mean, std=std)

    def heads(self, width: int, name: str) -> int:
        """As stated, or else as in the published ViT of this width."""
        if heads := self.network.get("num_attention_heads") or self._heads_in_timm() or HEADS_BY_WIDTH.get(width):
            return int(heads)
        remedy = f'Put a {CONFIG} beside the weights that holds {{"num_attention_heads": N}}.'
        if width % USUAL_HEAD_WIDTH or width > max(HEADS_BY_WIDTH):
            raise UserError(f"These weights of '{name}' are {width} wide, and don't show their heads. {remedy}")
        heads = width // USUAL_HEAD_WIDTH
        warnings.warn(f"These weights get {heads} heads, each as wide as in '{name}'. If not: {remedy}", stacklevel=1)
        return heads

    def activation(self, usual: str) -> str:
        """By timm's name."""
        stated = self.network.get("hidden_act") or self.network.get("model_args", {}).get("act_layer") or usual
        return str(TIMM_ACTIVATIONS.get(stated, stated))

    def check_norm(self, epsilon: float, name: str) -> None:
        """timm's saved form can't hold another epsilon. transformers' 1e-12 is as good as 1e-6."""
        stated = self.network.get("layer_norm_eps", epsilon)
        if abs(stated - epsilon) > 1e-6:
            raise UserError(f"The {CONFIG} beside the weights has layer_norm_eps {stated}, and '{name}' {epsilon}.")

    def _size(self) -> int | None:
        is_cropped = self.preprocessor.get("do_center_crop")
        size = self.preprocessor.get("crop_size" if is_cropped else "size")
        return (size.get("height") or size.get("shortest_edge")) if isinstance(size, dict) else size

    def _heads_in_timm(self) -> int | None:
        architecture = self.network.get("architecture")
        if not isinstance(architecture, str) or not timm.is_model(architecture):
            return None
        with torch.device("meta"):
            model: Any = timm.create_model(architecture, **self.network.get("model_args", {}))
        return next((module.num_heads for module in model.modules() if hasattr(module, "qkv")), None)


def _read(file: Location) -> dict[str, Any]:
    content = file.read_json() if file.is_file() else {}
    return content if isinstance(content, dict) else {}
