"""Each job as it is usually written, with the libraries' stock parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import kornia
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from retlab.config.settings import AugmentSettings, FrequencySettings, PretrainSettings
from retlab.data.decoding import reduced_size
from retlab.data.photographs import JPEG_QUALITY
from retlab.encoders.precision import autocast
from retlab.encoders.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from retlab.errors import import_extra
from retlab.frequency.filters import blurs, butterworth


def kornia_token_scores(images: NDArray[np.uint8], patch_size: int, settings: FrequencySettings) -> Tensor:
    def blur(maps: Tensor, sigma: float, radius: int) -> Tensor:
        return kornia.filters.gaussian_blur2d(maps, 2 * radius + 1, (sigma, sigma), border_type="constant")

    rgb, size, plane = torch.tensor(images).permute(0, 3, 1, 2) / 255, images.shape[1], (2, 3)
    field_blur, green_blur = blurs(settings, size, size)
    grey, green = rgb.mean(1, keepdim=True), rgb[:, 1:2]
    field = blur((grey > settings.fov_threshold * grey.amax(plane, keepdim=True)).float(), *field_blur).clamp(0, 1)
    green = green - green.amin(plane, keepdim=True)
    green = blur(green / (green.amax(plane, keepdim=True) + 1e-12) * field, *green_blur)
    gain = torch.tensor(butterworth(np.hypot(*np.mgrid[:size, :size] - size // 2), settings.cutoff, settings.order))
    spectrum = torch.fft.fftshift(torch.fft.fft2(green), plane) * gain
    magnitude = torch.fft.ifft2(torch.fft.ifftshift(spectrum, plane)).abs() * (field > settings.boundary)
    return avg_pool2d(magnitude, patch_size).flatten(1)


def kornia_augmentation(size: int, settings: AugmentSettings) -> Callable[[NDArray[np.uint8]], Tensor]:
    stock, aspect = kornia.augmentation, settings.max_aspect
    sequence = stock.AugmentationSequential(
        stock.RandomRotation(settings.rotation, p=1),
        stock.RandomResizedCrop((size, size), (settings.min_scale, 1), (1 / aspect, aspect)),
        stock.RandomHorizontalFlip(p=settings.flip),
        stock.ColorJitter(settings.brightness, settings.contrast, settings.saturation),
    )
    return lambda images: sequence(torch.tensor(images).permute(0, 3, 1, 2) / 255)


def pillow_reduce(source: Path, target: Path, long_side: int) -> None:
    image = Image.open(source).convert("RGB")
    image.resize(reduced_size(image.size, long_side), Image.Resampling.BICUBIC).save(target, quality=JPEG_QUALITY)


def _read_batch(transform: Callable[[Image.Image], Tensor], files: Sequence[Path]) -> Tensor:
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


def transformers_mae(
    vit: Any, settings: PretrainSettings, files: Any, device: torch.device, dtype: torch.dtype, workers: int
) -> Callable[[], None]:
    """A training step of `ViTMAEForPreTraining` at the size of the timm `vit`, with its data. `files` must last."""
    transformers: Any = import_extra("transformers", "clip")
    model, augment = settings.model, settings.augment
    config = transformers.ViTMAEConfig(
        image_size=model.image_size,
        patch_size=vit.patch_embed.patch_size[0],
        hidden_size=vit.embed_dim,
        num_hidden_layers=len(vit.blocks),
        num_attention_heads=vit.blocks[0].attn.num_heads,
        intermediate_size=4 * vit.embed_dim,
        decoder_hidden_size=model.decoder_width,
        decoder_num_hidden_layers=model.decoder_depth,
        decoder_num_attention_heads=model.decoder_heads,
        decoder_intermediate_size=4 * model.decoder_width,
        mask_ratio=model.mask_ratio,
        norm_pix_loss=settings.loss.normalise_targets,
    )
    network = transformers.ViTMAEForPreTraining(config).to(device).train()
    optimizer = torch.optim.AdamW(network.parameters(), 1e-5)
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(model.image_size, (augment.min_scale, 1)),
            v2.RandomRotation(augment.rotation),
            v2.RandomHorizontalFlip(augment.flip),
            v2.ColorJitter(augment.brightness, augment.contrast, augment.saturation),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    read, on_gpu = functools.partial(_read_batch, transform), device.type == "cuda"
    batches = iter(
        DataLoader(files, settings.train.batch_size, num_workers=workers, collate_fn=read, pin_memory=on_gpu)
    )

    def step() -> None:
        with autocast(device, dtype):
            loss = network(next(batches).to(device, non_blocking=True)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), settings.optimizer.clip_norm)
        optimizer.step()

    return step
