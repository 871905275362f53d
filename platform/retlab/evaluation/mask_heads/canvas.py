"""The frame that a segmenter works in. Every camera's field of view is scaled to fit it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from retlab.data.annotations import Mask

CELL = 16  # the canvas's pixels to a token
NOTHING = -30.0  # the logit outside the field of view


@dataclass(frozen=True)
class Canvas:
    """The most pixels that a field of view takes up. Black fills the rest, up to whole tokens."""

    width: int
    height: int

    @classmethod
    def around(cls, fields: Sequence[Mask], width: int | None = None) -> Canvas:
        """Most of these photographs then keep their resolution."""
        sizes = np.array(
            [(columns.stop - columns.start, rows.stop - rows.start) for rows, columns in map(_box, fields)]
        )
        width = width or round(np.median(sizes[:, 0]))
        return cls(width, round(width * np.quantile(sizes[:, 1] / sizes[:, 0], 0.9)))

    @property
    def padded(self) -> tuple[int, int]:
        """Height and width."""
        return -(-self.height // CELL) * CELL, -(-self.width // CELL) * CELL

    def place(self, field: Mask) -> Placement:
        box = _box(field)
        height, width = field[box].shape
        scale = min(self.width / width, self.height / height)
        if abs(scale - 1) < 0.05 and height <= self.padded[0] and width <= self.padded[1]:
            scale = 1  # resampling would only blur it
        return Placement(self, field, box, (max(1, round(height * scale)), max(1, round(width * scale))))


@dataclass(frozen=True)
class Placement:
    """The way from one photograph's pixels to the top left of the canvas, and back."""

    canvas: Canvas
    field: Mask  # [H, W] of the photograph
    box: tuple[slice, slice]
    size: tuple[int, int]  # height and width on the canvas

    def photograph(self, image: Image.Image) -> Tensor:
        """[1, 3, H, W] in [0, 1]."""
        return self.onto(np.asarray(image, np.float32).transpose(2, 0, 1) / 255, "bicubic")[None]

    def onto(self, planes: np.ndarray, mode: str = "bilinear") -> Tensor:
        """The photograph's [C, H, W], in [0, 1], to the canvas's. Outside the field they are zero."""
        cut = torch.tensor((planes * self.field)[:, *self.box], dtype=torch.float32)
        scaled = interpolate(cut[None], self.size, mode=mode, antialias=True)[0].clamp(0, 1)
        return pad(scaled, (0, self.canvas.padded[1] - self.size[1], 0, self.canvas.padded[0] - self.size[0]))

    def back(self, logits: Tensor) -> np.ndarray:
        """The canvas's [C, H, W] to the photograph's."""
        whole = np.full((len(logits), *self.field.shape), NOTHING, np.float32)
        used = logits[None, :, : self.size[0], : self.size[1]].float().cpu()
        whole[:, *self.box] = interpolate(used, self.field[self.box].shape, mode="bilinear", antialias=True)[0].numpy()
        whole[:, ~self.field] = NOTHING
        return whole


def _box(field: Mask) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(field.any(1)), np.flatnonzero(field.any(0))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)
