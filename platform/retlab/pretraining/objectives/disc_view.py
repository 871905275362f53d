"""The optic disc, as a view that a teacher is shown in place of the whole photograph."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import torch
from PIL import Image

from retlab.data.lesions import Pixels
from retlab.encoders.disc import DISC_CROP, disc_centre
from retlab.encoders.joined import INPUT
from retlab.encoders.preprocessing import Preprocessing


@dataclass(frozen=True)
class AroundDisc(Preprocessing):
    """A crop around the optic disc, cut from the photograph at its stored size."""

    def pixels(self, image: Image.Image) -> Pixels:
        reduced = torch.tensor(INPUT.pixels(image)).permute(2, 0, 1) / 255
        row, column = disc_centre(reduced[None])
        side = max(image.size)
        centre = int(column) * side / INPUT.size, int(row) * side / INPUT.size
        crop_side = round(DISC_CROP * side)
        crop = cv2.getRectSubPix(Preprocessing(side).pixels(image), (crop_side, crop_side), centre)
        return super().pixels(Image.fromarray(crop))
