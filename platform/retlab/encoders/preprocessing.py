"""How an encoder wants its photographs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from retlab.data.field_of_view import cut_to_field

Colour = tuple[float, ...]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    """`fit` makes a photograph square:

    - `pad`: the long side becomes `size`, with black on both sides of the short one;
    - `pad-corner`: the same, with black at the right or the bottom;
    - `field`: as `pad`, after cutting away what surrounds the field of view;
    - `crop`: the short side becomes `size / crop_share`, and the centre is cut out;
    - `stretch`: both sides become `size / crop_share`, and the centre is cut out.
    """

    size: int = 224
    fit: Literal["pad", "pad-corner", "field", "crop", "stretch"] = "pad"
    crop_share: float = 1
    interpolation: str = "bicubic"
    mean: Colour = IMAGENET_MEAN  # of RGB in [0, 1]
    std: Colour = IMAGENET_STD

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Preprocessing:
        return replace(cls(**stored), mean=tuple(stored["mean"]), std=tuple(stored["std"]))

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """An RGB image to uint8 [size, size, 3]."""
        method = Image.Resampling[self.interpolation.upper()]
        if self.fit == "field":
            image = cut_to_field(image)
        if self.fit in ("pad", "pad-corner", "field"):
            scale = self.size / max(image.size)
            image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)
            centring = (0, 0) if self.fit == "pad-corner" else (0.5, 0.5)
            return np.asarray(ImageOps.pad(image, (self.size, self.size), method, centering=centring))
        short = int(self.size / self.crop_share)
        width, height = (short if self.fit == "stretch" else int(short * side / min(image.size)) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        return np.asarray(image.resize((width, height), method).crop((left, top, left + self.size, top + self.size)))
