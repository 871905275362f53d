"""Finding the optic disc, in torch, so that it runs on any device and exports to ONNX."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from retlab.data.lesions import FIELD_LEVEL

DISC_CROP = 9 / 32  # of the photograph's side, or about two discs
COARSE = 56  # the side at which the disc is looked for, and the next lengths are given
DISC_BLUR, SURROUND_BLUR = 1.8, 7  # deviations
MARGIN = 15  # the disc is not this near the top or the bottom


def disc_centre(images: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column [N] of the brightest spot of the disc's size. A reflection or a large lesion can mislead.

    `images` is RGB in [0, 1], as [N, 3, S, S], where S is a multiple of 112.
    """
    step = int(images.shape[-1]) // COARSE
    with torch.autocast(images.device.type, enabled=False):
        coarse = avg_pool2d(255 * images.detach(), step)
        lit = (coarse.amax(1, keepdim=True) > FIELD_LEVEL).float()
        brightness = coarse[:, :2].mean(1, keepdim=True)
        near = _blurred(brightness, lit, DISC_BLUR)
        surround = _blurred(brightness, lit, SURROUND_BLUR)
        inside_rim = -max_pool2d(-lit, 3, 1, 1)
        excess = ((near - surround) * inside_rim)[:, 0, MARGIN:-MARGIN]
    place = excess.flatten(1).argmax(1)
    row, column = place // COARSE + MARGIN, place % COARSE
    return row * step + step // 2, column * step + step // 2


def _blurred(values: Tensor, lit: Tensor, deviation: float) -> Tensor:
    """Of the lit pixels alone, so that the surround doesn't darken the rim."""
    along = torch.arange(COARSE, device=values.device)
    bell = (-(((along[:, None] - along) / deviation) ** 2) / 2).exp()
    return (bell @ (values * lit) @ bell) / (bell @ lit @ bell + 1e-3)
