"""The augmentation with kornia, for the trainer's own device. No line waits for that device."""

from __future__ import annotations

from kornia import enhance
from kornia.geometry.transform import warp_affine
from torch import Tensor
from torch.nn.functional import avg_pool2d


def apply_transforms(images: Tensor, transforms: Tensor, reduction: int = 1) -> Tensor:
    """As `augment.apply_transforms`. `transforms` [N, 9] holds each `Transform.as_numbers`."""
    size, matrices = images.shape[1], transforms[:, :6].reshape(-1, 2, 3)
    pixels = warp_affine(images.permute(0, 3, 1, 2) / 255, matrices, (size, size), align_corners=False)
    if reduction > 1:
        pixels = avg_pool2d(pixels, reduction)
    brightness, contrast, saturation = transforms[:, 6:].T
    pixels = enhance.adjust_brightness_accumulative(pixels, brightness)
    pixels = enhance.adjust_contrast_with_mean_subtraction(pixels, contrast)
    pixels = enhance.adjust_saturation_with_gray_subtraction(pixels, saturation)
    return pixels.mul_(255).round_().byte().permute(0, 2, 3, 1)
