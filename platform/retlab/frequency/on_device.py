"""The token scores in torch, for the trainer's own device. No line waits for it. See `scores` for the equations."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from retlab.config.settings import FrequencySettings
from retlab.frequency.filters import banded_gaussian, blurs, butterworth
from retlab.frequency.scores import top_count


def token_scores(images: Tensor, patch_size: int, settings: FrequencySettings) -> Tensor:
    """uint8 [N, S, S, 3] to float32 [N, tokens]."""
    size = images.shape[1]
    field_blur, green_blur, gain = _filters(size, settings, images.device)
    red, green, blue = images.float().unbind(-1)
    grey = red + green + blue
    field = (field_blur @ grey.gt_(settings.fov_threshold * grey.amax((1, 2), keepdim=True)) @ field_blur).clamp_(0, 1)
    low, high = green.amin((1, 2), keepdim=True), green.amax((1, 2), keepdim=True)
    green = green_blur @ ((green - low) / (high - low).clamp_min(1) * field) @ green_blur
    magnitude = torch.fft.irfft2(torch.fft.rfft2(green) * gain, s=(size, size)).abs_() * (field > settings.boundary)
    return avg_pool2d(magnitude[:, None], patch_size).flatten(1)


def top_tokens(scores: Tensor, ratio: float) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, : top_count(scores.shape[1], ratio)].sort().values


@functools.lru_cache(maxsize=2)
def _filters(size: int, settings: FrequencySettings, device: torch.device) -> list[Tensor]:
    distance = np.hypot(np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size))
    arrays = [banded_gaussian(size, *blur) for blur in blurs(settings, size, size)]
    return [
        torch.tensor(one, device=device) for one in (*arrays, butterworth(distance, settings.cutoff, settings.order))
    ]
