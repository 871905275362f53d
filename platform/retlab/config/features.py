"""How photographs become features."""

from __future__ import annotations

from typing import Literal

from pydantic import PositiveInt

from retlab.config.section import Device, FeaturePrecision, Section

Pooling = Literal["cls", "mean"]
Readout = Literal["cls", "blocks", "blocks+patches"]


class EncoderOptions(Section):
    """What one encoder may also be given alone, after its name."""

    image_size: PositiveInt | None = None
    """Unset, each encoder's own. For one encoder alone, write `NAME,image_size=448`."""
    pooling: Pooling | None = None
    """A timm ViT's [CLS], or the mean of its patch tokens. Unset, each encoder's own."""
    readout: Readout | None = None
    """`cls` is the usual output. `blocks` and `blocks+patches` read several blocks of a ViT. Unset, each one's own."""


class FeatureSettings(EncoderOptions):
    """For all of a command's encoders."""

    projected: bool = False
    """Take a CLIP model's features after its projection."""
    device: Device = "auto"
    """As for `train.device`."""
    precision: FeaturePrecision = "auto"
    """As for `train.precision`, or `int8`, which `auto` also [takes where it helps](performance.md#int8)."""
