"""A model that segments photographs: a frozen encoder under a trained head."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from retlab.data.annotations import Mask
from retlab.data.field_of_view import field_mask
from retlab.encoders.encoder import Encoder
from retlab.encoders.weights import Tensors, load_strictly
from retlab.evaluation.mask_heads.networks import HEADS, WindowedEncoder, enhanced
from retlab.models.manifest import SegmenterManifest


@dataclass(frozen=True)
class Segmenter:
    """An encoder with the weights of a head that gives a mask for each class."""

    manifest: SegmenterManifest
    encoder: Encoder
    head: Tensors

    @functools.cached_property
    def network(self) -> nn.Module:
        return SegmentationNetwork(self).eval()

    @torch.inference_mode()
    def masks(self, image: Image.Image, size: tuple[int, int]) -> tuple[Mask, Mask]:
        """The field of view [H, W] and the classes [classes, H, W], at this width and height."""
        placement = self.manifest.canvas.place(field_mask(image))
        canvas = placement.photograph(image).to(self.encoder.device)
        logits = placement.back(self.network(canvas)[0])
        margins = torch.tensor(logits - np.array(self.manifest.thresholds, np.float32)[:, None, None])
        # A class at a time, since a camera's frame may have 20 million pixels.
        enlarged = (interpolate(margin[None, None], size[::-1], mode="bilinear")[0, 0] for margin in margins)
        field = np.asarray(Image.fromarray(placement.field).resize(size))
        return field, np.stack([margin.numpy() >= 0 for margin in enlarged])

    def head_arrays(self) -> dict[str, Any]:
        """What the head's file holds."""
        return {name: tensor.cpu().numpy() for name, tensor in self.head.items()}

    @classmethod
    def from_arrays(cls, manifest: SegmenterManifest, encoder: Encoder, arrays: dict[str, Any]) -> Segmenter:
        return cls(manifest, encoder, {name: torch.tensor(array) for name, array in arrays.items()})


class SegmentationNetwork(nn.Module):
    """From the canvas [1, 3, H, W], in [0, 1], to logits [1, classes, H, W]."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        manifest = segmenter.manifest
        self.encoder = WindowedEncoder(segmenter.encoder)
        self.head = HEADS[manifest.head](self.encoder.channels, len(manifest.classes), manifest.channels)
        load_strictly(self.head, segmenter.head, "the segmentation head")

    def forward(self, canvas: Tensor) -> Tensor:
        logits: Tensor = self.head(enhanced(canvas), self.encoder(canvas))
        return logits
