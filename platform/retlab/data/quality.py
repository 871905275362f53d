"""Whether a photograph can be graded at all, from five plain measurements. None of them knows a disease."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retlab.data.field_of_view import find_field, in_pixels

SIDE = 224  # of the field, when it is measured
BURNT_LEVEL = 230  # in both red and green
CLOSE_UPS = (2, 3)  # a picture with no round field may be a crop around the disc, enlarged as many times
MOUNT_LEVEL, MOUNT_TINT = 90, 16  # a slide's mount is this light in every channel, and this even in colour
RIM = 25  # the kernel that narrows the field, whose edge is sharp however blurred the retina is
QUALITY_COLUMNS = ("quality", "ungradable", "ungradable_reason")
DARKEST, LEAST_DETAIL, MOST_DETAIL, LEAST_COVERAGE = 42, 0.05, 0.45, 0.58
MOST_BURNT = MOST_FOREIGN = 0.4


@dataclass(frozen=True)
class Quality:
    """One photograph's measurements."""

    brightness: float  # the brightest channel's upper quartile in the field, of 255
    burnt: float  # the share of the field that is nearly white or pure yellow
    detail: float  # how crisp the finest structures are
    coverage: float  # the lit share of the smallest circle around the field
    foreign: float  # the share of the field in colours that no retina has
    redness: float  # red over green

    @property
    def scores(self) -> dict[str, float]:
        """For each fault: 0 at its worst, 0.5 at its limit, and 1 for a photograph that is well clear of it."""
        return {
            "dark": _graded(self.brightness, (0, DARKEST, 3 * DARKEST)),
            "not a fundus": min(
                _graded(-self.foreign, (-1, -MOST_FOREIGN, 0)),
                _graded(-self.detail, (-2 * MOST_DETAIL, -MOST_DETAIL, -MOST_DETAIL / 2)),
            ),
            "overexposed": _graded(-self.burnt, (-1, -MOST_BURNT, 0)),
            "cut off": _graded(self.coverage, (0, LEAST_COVERAGE, 0.7)),
            "blurred": _graded(self.detail, (0, LEAST_DETAIL, 3 * LEAST_DETAIL)),
        }

    @property
    def score(self) -> float:
        return math.floor(1000 * min(self.scores.values())) / 1000

    @property
    def reason(self) -> str:
        """The first fault, which may explain later ones."""
        return next((fault for fault, score in self.scores.items() if score < 0.5), "")

    @property
    def ungradable(self) -> bool:
        return bool(self.reason)

    def cells(self) -> dict[str, object]:
        """As the columns of a table."""
        return dict(zip(QUALITY_COLUMNS, (self.score, self.ungradable, self.reason), strict=True))


def measure_quality(image: Image.Image) -> Quality:
    field = find_field(image)
    if not field.is_round and (darkened := _with_dark_surround(image)):
        image, field = darkened, find_field(darkened)
    left, top, right, bottom = map(round, in_pixels(field.box, image.size))
    cropped = np.asarray(image)[top:bottom, left:right]
    size = [max(1, round(SIDE * side / max(cropped.shape[:2]))) for side in cropped.shape[1::-1]]
    pixels = np.asarray(cv2.resize(cropped, size, interpolation=cv2.INTER_AREA), np.uint8)
    lit = _lit(pixels, field.surround if field.area < 1 else (0, 0, 0))
    inner = cv2.erode(lit, np.ones((RIM, RIM), np.uint8), borderValue=(0,))[::2, ::2] > 0
    if not inner.any():
        return Quality(float(np.quantile(pixels.max(2), 0.75)), float(pixels.min() > BURNT_LEVEL), 0, 0, 0, 1)
    red, green, blue = pixels[::2, ::2][inner].T.astype(np.float32)
    # Behind a round mask, a grey or greenish picture may still be a retina.
    is_round = not lit[np.ix_((2, -3), (2, -3))].any()
    green_plane = pixels[..., 1].astype(np.float32)
    detail = _detail(green_plane, inner)
    for step in () if is_round else CLOSE_UPS:
        if detail < 3 * LEAST_DETAIL:
            reduced = cv2.resize(green_plane, green_plane[::step, ::step].shape[::-1], interpolation=cv2.INTER_AREA)
            detail = max(detail, _detail(np.asarray(reduced, np.float32), inner[::step, ::step]))
    return Quality(
        brightness=float(np.quantile(np.maximum(red, green), 0.75)),
        burnt=float(np.mean(np.minimum(red, green) > BURNT_LEVEL)),
        detail=detail,
        coverage=_coverage(lit),
        foreign=float(np.mean(np.maximum(green, blue) > (1.25 * red + 12 if is_round else 0.9 * red))),
        redness=float(np.median(red / (green + 1))),
    )


def _with_dark_surround(image: Image.Image) -> Image.Image | None:
    """A scanned slide or print, with its pale and uneven mount painted black. None for any other picture."""
    pixels = np.array(image.reduce(max(1, max(image.size) // (2 * SIDE))))
    smoothed = cv2.blur(pixels, (5, 5)).astype(np.int16)
    lightness = smoothed.min(2)
    tint = smoothed - lightness[..., None]
    corners = ([0, 0, -1, -1], [0, -1, 0, -1])
    has_corners_tint = np.abs(tint - np.median(tint[corners], 0)).max(2) < MOUNT_TINT
    _, patches = cv2.connectedComponents(((lightness > MOUNT_LEVEL) & has_corners_tint).astype(np.uint8))
    mount = np.isin(patches, patches[corners])
    if not patches[corners].all() or mount.mean() > 0.9 or np.median(lightness[mount]) < np.median(lightness[~mount]):
        return None  # the last is a close-up of a pale retina, whose disc is paler still
    pixels[cv2.dilate(mount.astype(np.uint8), np.ones((7, 7), np.uint8)) > 0] = 0
    return Image.fromarray(pixels)


def _graded(value: float, levels: tuple[float, float, float]) -> float:
    return float(np.interp(value, levels, (0, 0.5, 1)))


def _coverage(lit: NDArray[np.uint8]) -> float:
    """A whole field that was stretched is an ellipse, and lacks nothing."""
    rows, columns = (np.linspace(-1, 1, side) for side in lit.shape)
    if np.mean(lit == (rows[:, None] ** 2 + columns**2 <= 1)) > 0.95:
        return 1
    outline = cv2.findContours(lit, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0][0]
    return float(lit.sum() / (math.pi * cv2.minEnclosingCircle(outline)[1] ** 2))


def _detail(green: NDArray[np.float32], inner: NDArray[np.bool_]) -> float:
    """Fine contrast over the root of coarse contrast: defocus takes the first, and haze takes both."""
    if not inner.any():
        return 0

    def blurred(plane: NDArray[np.float32], deviation: float) -> NDArray[np.float32]:
        return np.asarray(cv2.GaussianBlur(plane, (0, 0), deviation), np.float32)

    fine, smooth, background = blurred(green, 0.7), blurred(green, 2), blurred(green, 4)
    for _ in range(2):  # one pass leaves the curvature of a blurred disc
        fine = fine - blurred(fine, 1.2)
    level = background[::2, ::2][inner] + 12  # the 12 grey levels keep dark noise small
    small, large = (np.quantile(np.abs(band[::2, ::2][inner]) / level, 0.99) for band in (fine, smooth - background))
    return float(small / math.sqrt(large + 1e-4))


def _lit(pixels: NDArray[np.uint8], surround: tuple[float, ...]) -> NDArray[np.uint8]:
    """1 on the largest patch that differs from the surround. Burnt-in text is another patch."""
    difference = np.maximum.reduce([np.abs(pixels[..., i] - np.int16(level)) for i, level in enumerate(surround)])
    differs = (difference > max(2, 0.1 * float(np.quantile(difference[::4, ::4], 0.9)))).astype(np.uint8)
    count, patches, sizes, _ = cv2.connectedComponentsWithStats(differs)
    return np.asarray(patches == 1 + sizes[1:, cv2.CC_STAT_AREA].argmax() if count > 1 else differs, np.uint8)
