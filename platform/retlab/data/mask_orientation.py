"""Whether masks were drawn on the upright photographs or, by a tool that ignores EXIF, on the stored pixels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retlab.data.decoding import Photograph, Unreadable
from retlab.data.field_of_view import field_mask
from retlab.data.mask_pixels import Labels
from retlab.errors import UserError
from retlab.io.storage import Location

UPRIGHT, STORED = "upright", "stored"
SHAPE_TOLERANCE = 0.02
MIN_CONTRAST, CLEARLY_MORE = 4, 3  # in grey levels, and as a ratio
AGREEMENT = 0.8
NEAR = np.ones((9, 9), np.uint8)


@dataclass(frozen=True)
class Evidence:
    """What one mask of a rotated photograph shows."""

    drawn_on: str | None  # by its shape, or by where its marks lie
    fits_both: bool  # and marks other pixels each way


def placements(labels: Labels, mask: Photograph, photograph: Photograph) -> dict[str, Image.Image]:
    """The labels over the upright photograph, for each way of drawing them that their shape allows."""
    ways = {UPRIGHT: Image.fromarray(labels)}
    if photograph.turn is not None and (mask.turn is None or not _same_shape(mask.size, photograph.size)):
        ways[STORED] = ways[UPRIGHT].transpose(photograph.turn)
    if fitting := {way: image for way, image in ways.items() if _same_shape(image.size, photograph.size)}:
        return fitting
    raise Unreadable(
        f"it is {mask.size[0]} x {mask.size[1]}, and its photograph {photograph.size[0]} x {photograph.size[1]}"
    )


def weigh(ways: Mapping[str, Image.Image], photograph: Photograph) -> Evidence:
    """A mark that lies on its vessel, lesion or disc stands out from the retina around it."""
    if len(ways) == 1:
        return Evidence(next(iter(ways)), fits_both=False)
    if ways[UPRIGHT].tobytes() == ways[STORED].tobytes():
        return Evidence(None, fits_both=False)
    image = photograph.image.reduce(max(1, max(photograph.image.size) // 512))
    green = np.asarray(image)[..., 1]
    retina = cv2.erode(field_mask(image).astype(np.uint8), NEAR) > 0
    contrasts = {
        way: _contrast(green, np.asarray(labels.resize(image.size, Image.Resampling.NEAREST)) > 0, retina)
        for way, labels in ways.items()
    }
    worse, better = sorted(contrasts, key=contrasts.__getitem__)
    is_clear = contrasts[better] >= max(MIN_CONTRAST, CLEARLY_MORE * contrasts[worse])
    return Evidence(better if is_clear else None, fits_both=True)


def decide_orientation(evidence: Mapping[Location, Evidence]) -> str:
    """One way for all the masks whose own shape doesn't tell, since one tool drew them."""
    doubtful = [file for file, found in evidence.items() if found.fits_both]
    if not doubtful:
        return UPRIGHT
    votes = Counter(found.drawn_on for found in evidence.values() if found.drawn_on)
    for way, count in votes.items():
        if count >= AGREEMENT * votes.total():
            return way
    raise UserError(
        f"The photograph of {doubtful[0]} is turned by its EXIF header, and the mask has no such header. "
        f"Give --masks-drawn-on {UPRIGHT} if masks match the photographs as a viewer shows them, "
        f"or --masks-drawn-on {STORED} if they were drawn in a tool that ignores the rotation."
    )


def _contrast(green: NDArray[np.uint8], marked: NDArray[np.bool_], retina: NDArray[np.bool_]) -> float:
    inside = marked & retina
    around = (cv2.dilate(marked.astype(np.uint8), NEAR) > 0) & retina & ~marked
    return abs(float(green[inside].mean() - green[around].mean())) if inside.any() and around.any() else 0


def _same_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) < SHAPE_TOLERANCE
