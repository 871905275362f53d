"""Training views in torch, for the trainer's own device. No line waits for it."""

from __future__ import annotations

from kornia import enhance
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample


def apply_views(images: Tensor, views: Tensor, reduction: int = 1) -> Tensor:
    """As `augment.apply_views`. `views` [N, 9] holds each `View.as_numbers()`."""
    pixels = images.permute(0, 3, 1, 2) / 255
    grid = affine_grid(views[:, :6].reshape(-1, 2, 3), list(pixels.shape), align_corners=False)
    pixels = grid_sample(pixels, grid, align_corners=False)
    if reduction > 1:
        pixels = avg_pool2d(pixels, reduction)
    brightness, contrast, saturation = views[:, 6:].T
    pixels = enhance.adjust_brightness_accumulative(pixels, brightness)
    pixels = enhance.adjust_contrast_with_mean_subtraction(pixels, contrast)
    pixels = enhance.adjust_saturation_with_gray_subtraction(pixels, saturation)
    return pixels.mul_(255).round_().byte().permute(0, 2, 3, 1)
