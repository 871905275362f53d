"""The token scores with kornia, for the trainer's own device. No line waits for it. `scores` has the equations."""

from __future__ import annotations

import functools

import numpy as np
import torch
from kornia.filters import filter2d_separable
from torch import Tensor
from torch.nn.functional import avg_pool2d

from retlab.config.settings import FrequencySettings
from retlab.frequency.filters import blurs, butterworth, gaussian
from retlab.frequency.scores import top_count


def token_scores(images: Tensor, patch_size: int, settings: FrequencySettings) -> Tensor:
    """uint8 [N, S, S, 3] to float32 [N, tokens]."""
    size = images.shape[1]
    field_kernel, green_kernel, gain = _filters(size, settings, images.device)
    red, green, blue = images.float()[:, None].unbind(-1)  # each [N, 1, S, S]

    grey = red + green + blue
    inside = grey > settings.fov_threshold * grey.amax((2, 3), keepdim=True)
    field = filter2d_separable(inside.float(), field_kernel, field_kernel, "constant").clamp_(0, 1)

    low, high = green.amin((2, 3), keepdim=True), green.amax((2, 3), keepdim=True)
    stretched = (green - low) / (high - low).clamp_min(1)
    softened = filter2d_separable(stretched * field, green_kernel, green_kernel, "constant")
    magnitude = torch.fft.irfft2(torch.fft.rfft2(softened) * gain, s=(size, size)).abs_()
    return avg_pool2d(magnitude * (field > settings.boundary), patch_size).flatten(1)


def top_tokens(scores: Tensor, ratio: float) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, : top_count(scores.shape[1], ratio)].sort().values


@functools.lru_cache(maxsize=2)
def _filters(size: int, settings: FrequencySettings, device: torch.device) -> list[Tensor]:
    """The kernels [1, taps] of the two blurs, and the high-pass gain."""
    kernels = [gaussian(sigma, radius)[None] for sigma, radius in blurs(settings, size, size)]
    distance = np.hypot(np.fft.fftfreq(size, 1 / size)[:, None], np.fft.rfftfreq(size, 1 / size))
    gain = butterworth(distance, settings.cutoff, settings.order)
    return [torch.tensor(array, device=device) for array in (*kernels, gain)]
