"""The networks of segmentation. H and W are multiples of `CELL`, and a token map is [N, D, H / CELL, W / CELL]."""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate, pad

from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import is_vit
from retlab.encoders.tokens import patch_tokens, token_shape
from retlab.evaluation.mask_heads.canvas import CELL

BLOCKS = 4  # of a ViT, as in UNETR (Hatamizadeh et al. 2022)
LIT, DIM = 4 / 255, 12 / 255  # the least level inside the field; and what keeps noise down where it is dark


class WindowedEncoder(nn.Module):
    """A frozen encoder, run on overlapping windows. It isn't told where in the photograph a window lies."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        shape, fit = token_shape(encoder, BLOCKS), encoder.preprocessing
        assert shape
        self.network, self.size, self.channels = encoder.backbone, fit.size, shape[0]
        self.cells = shape[1] if is_vit(self.network) else max(1, fit.size // CELL)  # along a window
        self.mean, self.std = (nn.Buffer(torch.tensor(v).float()[:, None, None]) for v in (fit.mean, fit.std))

    def forward(self, image: Tensor) -> Tensor:
        """[1, 3, H, W] in [0, 1] to its token map. Where windows overlap, their mean."""
        (height, width), cells = (side // CELL for side in image.shape[2:]), self.cells
        rows, columns = max(height, cells), max(width, cells)
        image = pad(image, (0, (columns - width) * CELL, 0, (rows - height) * CELL))
        corners = list(itertools.product(self._starts(rows), self._starts(columns)))
        side = cells * CELL
        windows = torch.cat([image[..., y * CELL :, x * CELL :][..., :side, :side] for y, x in corners])
        windows = interpolate(windows, (self.size, self.size), mode="bilinear")
        tokens = patch_tokens(self.network, (windows - self.mean) / self.std, BLOCKS).float()
        if tokens.shape[-1] != cells:
            resample = adaptive_avg_pool2d if tokens.shape[-1] % cells == 0 else interpolate
            tokens = resample(tokens, (cells, cells))
        total, count = tokens.new_zeros(self.channels, rows, columns), np.zeros((rows, columns), np.float32)
        for (y, x), window in zip(corners, tokens, strict=True):
            total = total + pad(window, (x, columns - x - cells, y, rows - y - cells))
            count[y : y + cells, x : x + cells] += 1
        return (total / torch.tensor(count, device=total.device))[None, :, :height, :width]

    def _starts(self, length: int) -> list[int]:
        """Evenly spaced, so that neighbours overlap by a token or more."""
        count = max(1, math.ceil((length - 1) / max(1, self.cells - 1)))
        return [round(start) for start in np.linspace(0, length - self.cells, count)]


def enhanced(image: Tensor) -> Tensor:
    """[1, 3, H, W] in [0, 1] to [1, 6, H, W] that depend little on the camera: local contrast, then relative colour."""
    lit = (image.amax(1, keepdim=True) > LIT).float()
    coarse = avg_pool2d(torch.cat([image * lit, lit], 1), 8)
    for _ in range(3):  # nearly a Gaussian, of 20 pixels' deviation
        coarse = avg_pool2d(coarse, 5, 1, 2)
    blurred = interpolate(coarse, scale_factor=8.0, mode="bilinear")
    background = blurred[:, :3] / blurred[:, 3:].clamp(min=1e-3)
    contrast = lit * (image - background) / (background + DIM)

    def mean(planes: Tensor) -> Tensor:
        return planes.sum((2, 3), keepdim=True) / lit.sum().clamp(min=1)

    colour = lit * ((image + DIM) / (mean(image * lit) + DIM) - 1)
    contrast = contrast / (2 * mean(contrast.abs()) + 0.01)
    return torch.cat([contrast.clamp(-8, 8), 2 * colour.clamp(max=3)], 1)


class LinearHead(nn.Sequential):
    """Each token gives the logits of the 4 x 4 parts of its own patch. It measures the encoder alone."""

    sees_pixels = False

    def __init__(self, tokens: int, classes: int, channels: int) -> None:
        super().__init__(nn.BatchNorm2d(tokens, affine=False), nn.Conv2d(tokens, 16 * classes, 1), nn.PixelShuffle(4))
        nn.init.zeros_(self.get_parameter("1.weight"))
        nn.init.constant_(self.get_parameter("1.bias"), -3)

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:  # type: ignore[override]
        """The scale lets one rate suit both heads, and tokens of any width."""
        norm, linear, shuffle = self
        scaled = norm(tokens) * 4 / tokens.shape[1] ** 0.5
        return interpolate(shuffle(linear(scaled)), scale_factor=4.0, mode="bilinear")


class UNetHead(nn.Module):
    """The decoder: a small U-Net on the pixels, which the tokens join at its coarsest level."""

    sees_pixels = True

    def __init__(self, tokens: int, classes: int, channels: int) -> None:
        super().__init__()
        widths = [channels, channels * 3 // 2, channels * 3, channels * 4]  # at 1, 1/2, 1/4 and 1/8
        steps = list(itertools.pairwise(widths))
        self.down = nn.ModuleList(
            [_layer(6, channels), *(nn.Sequential(_layer(a, b, stride=2), _layer(b, b)) for a, b in steps)]
        )
        self.tokens = nn.Sequential(
            nn.BatchNorm2d(tokens, affine=False), nn.Conv2d(tokens, widths[-1], 1), nn.BatchNorm2d(widths[-1])
        )
        self.joined = _layer(widths[-1], widths[-1])
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in reversed(steps))
        self.up = nn.ModuleList(_layer(a, a) for a, _ in reversed(steps))
        self.logits = nn.Conv2d(channels, classes, 1)
        nn.init.constant_(self.get_parameter("logits.bias"), -1.5)  # most pixels are background

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """`enhanced` pixels [N, 6, H, W] and their token map to logits [N, classes, H, W]."""
        levels = []
        for layer in self.down:
            levels.append(pixels := layer(pixels))
        maps = self.joined(levels.pop() + _doubled(self.tokens(tokens)))
        for narrow, layer in zip(self.narrow, self.up, strict=True):
            maps = layer(levels.pop() + _doubled(narrow(maps)))
        logits: Tensor = 2 * self.logits(maps)
        return logits


MaskHead = LinearHead | UNetHead
HEADS: dict[str, type[MaskHead]] = {"linear": LinearHead, "decoder": UNetHead}


def _layer(before: int, after: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True))


def _doubled(maps: Tensor) -> Tensor:
    return interpolate(maps, scale_factor=2.0, mode="bilinear")
