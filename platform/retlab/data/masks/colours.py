"""One mask file's flat colours, and where they lie. Only the whole set tells which are background, marks or shades."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

Colour = tuple[int, ...]  # red, green, blue and opacity. A class number is a very dark grey
Pixels = NDArray[np.uint8]  # [H, W, 4]
Labels = NDArray[np.uint8]  # [H, W]: places in a palette

CLEAR: Colour = (0, 0, 0, 0)
BLACK: Colour = (0, 0, 0, 255)
WHITE: Colour = (255, 255, 255, 255)
NOISE = 16  # grey levels, by which compression may move a flat colour
FAINT = 2 * NOISE  # marks that are no stronger are class numbers, which compression destroys
VIVID = 175  # compression leaves no stray hue that is as strong
HALF = 0.495  # so that 127 is half of 255
EDGE = np.ones((5, 5), np.uint8)  # the most that a soft edge spans
FEW_COLOURS = 16
FLAT_RANGE, FLAT_SPREAD = 12, 3  # grey levels: across a flat patch, and around the colour that it stands for
MIN_FLAT_PIXELS = 9
MIN_SHARPNESS, MIN_ISOLATION = 0.55, 0.78  # shares of the pixels nearby in colour. A slope spreads them evenly
PLAIN_BORDER = 0.9  # the share of the frame's edge that a mask's own background fills
SPECKLE = 1.5  # the outline of scattered pixels, over their area
MOSTLY_APART = 0.2  # the share of their outlines along which numbered objects may touch each other


@dataclass(frozen=True)
class MaskSurvey:
    """One mask's flat colours, and where they lie."""

    areas: Counter[Colour]  # in pixels
    contacts: Counter[tuple[Colour, Colour]]  # pairs of neighbouring pixels, in both orders
    corners: list[Colour]
    centre: Colour
    own_background: Colour | None  # where this file leaves no doubt
    peaks: list[Colour]  # of a smoothed or compressed mask: each hue at its strongest, as thin marks are nowhere flat

    @property
    def is_soft(self) -> bool:
        return bool(self.peaks)

    @property
    def is_blank(self) -> bool:
        first, *others = self.areas
        return not others and all(distance(peak, first) <= NOISE for peak in self.peaks)


def colour_pixels(mask: Image.Image) -> Pixels:
    """Each pixel is either opaque or `CLEAR`."""
    if mask.mode.startswith(("I", "F")):
        mask = Image.fromarray(_as_grey(np.asarray(mask)))
    pixels = np.array(mask.convert("RGBA"))
    if mask.has_transparency_data:
        is_clear = pixels[..., 3] <= pixels[..., 3].max() // 2
        pixels[..., 3] = 255
        is_drawn_on_black = np.mean(~is_clear & (packed(pixels) == packed(BLACK))) > 0.5
        pixels[is_clear] = BLACK if is_drawn_on_black else CLEAR
    return pixels


def label_pixels(pixels: Pixels, palette: Sequence[Colour]) -> Labels:
    """The palette starts with the background. A shade is marked if it is at least half of the faintest mark."""
    labels = np.zeros(pixels.shape[:2], np.uint8)
    background, *marks = palette
    if not marks:
        return labels
    differs = packed(pixels) != packed(background)
    codes, places = np.unique(packed(pixels)[differs], return_inverse=True)
    colours = unpacked(codes)
    errors = np.stack([_squared_error(colours, mark) for mark in marks])  # [marks, colours]
    faintest = min(distance(mark, background) for mark in marks)
    is_marked = np.abs(colours - background).max(1) >= HALF * faintest
    labels[differs] = np.where(is_marked, 1 + errors.argmin(0), 0)[places]
    has_shades = errors.min(0).any()
    return _without_halos(labels, pixels, palette) if has_shades and len(marks) > 1 else labels


def palette_of(background: Colour, colours: Iterable[Colour]) -> list[Colour]:
    """The background, and then the other colours from the faintest to the strongest."""
    return sorted({background, *colours}, key=lambda colour: (_squared_error(np.array(colour), background), colour))


def distance(first: Colour, second: Colour) -> int:
    return max(abs(own - other) for own, other in zip(first, second, strict=True))


def share_a_hue(colours: NDArray[np.integer] | Colour, other: Colour, background: Colour) -> NDArray[np.bool_]:
    """Whether they lead away from the background as `other` does, to within 50 degrees. A blend is 45 away at most."""
    steps, direction = np.subtract(colours, background), np.subtract(other, background)
    lengths = np.linalg.norm(steps, axis=-1) * np.linalg.norm(direction)
    return np.asarray(steps @ direction >= np.cos(np.radians(50)) * lengths)


def colour_name(colour: Colour) -> str:
    """A grey's value, or else six hexadecimal digits."""
    red, green, blue, _ = colour
    if colour == CLEAR:
        return "transparent"
    return str(red) if red == green == blue else f"{red:02x}{green:02x}{blue:02x}"


def packed(pixels: Pixels | Colour) -> NDArray[np.uint32]:
    """One number for each colour: [..., 4] to [...]."""
    return np.ascontiguousarray(pixels, np.uint8).view(np.uint32)[..., 0]


def unpacked(codes: NDArray[np.uint32]) -> NDArray[np.int32]:
    return codes.view(np.uint8).reshape(-1, 4).astype(np.int32)


def _as_grey(values: NDArray[np.number]) -> NDArray[np.uint8]:
    """Probabilities and 16-bit greys fill 0 to 255. Class numbers stay as they are."""
    values = np.nan_to_num(values).clip(0)
    if values.dtype.kind == "f" and values.max() <= 1 and (values % 1).any():
        values = np.round(255 * values)
    elif values.max() > 255:
        values = np.ceil(values / 257)
    return np.asarray(values.clip(0, 255), np.uint8)


def _without_halos(labels: Labels, pixels: Pixels, palette: Sequence[Colour]) -> Labels:
    """The soft edge of a white mark on black passes through grey, which isn't the grey class."""
    fainter, stronger = cv2.erode(labels, EDGE), cv2.dilate(labels, EDGE)
    on_edge = (fainter < labels) & (labels < stronger)
    sides = np.stack([fainter[on_edge], stronger[on_edge]]).astype(np.intp)  # [2, pixels on an edge]
    errors = _squared_error(np.array(palette)[sides], pixels[on_edge])
    labels[on_edge] = np.where(errors[1] <= errors[0], sides[1], sides[0])
    return labels


def _squared_error(colours: NDArray[np.integer], other: Pixels | Colour) -> NDArray[np.integer]:
    return np.asarray(np.square(colours - other).sum(-1))


def survey_mask(pixels: Pixels, is_lossy: bool) -> tuple[MaskSurvey, Labels]:
    """The labels are 0 where the mask has its commonest colour."""
    counted = Image.fromarray(pixels).getcolors(255) or []
    colours = [colour for _, colour in sorted(counted, reverse=True) if isinstance(colour, tuple)]
    if colours and (not is_lossy or len(colours) == 1):
        survey, labels = _survey(pixels, colours, [])
        if _is_crisp(survey, colours):
            return survey, labels
    colours = _flat_colours(pixels)
    return _survey(pixels, colours, _peaks(pixels, colours[0]))


def _survey(pixels: Pixels, colours: list[Colour], peaks: list[Colour]) -> tuple[MaskSurvey, Labels]:
    """`colours` start with the commonest."""
    palette = palette_of(colours[0], colours)
    labels = label_pixels(pixels, palette)
    sizes = np.bincount(labels[labels > 0], minlength=len(palette))
    sizes[0] = labels.size - sizes.sum()
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    own_background = palette[0] if np.mean(border == 0) >= PLAIN_BORDER else None
    survey = MaskSurvey(
        areas=+Counter(dict(zip(palette, sizes.tolist(), strict=True))),
        contacts=_contacts(labels, palette),
        corners=[palette[place] for place in labels[[0, 0, -1, -1], [0, -1, 0, -1]]],
        centre=palette[labels[labels.shape[0] // 2, labels.shape[1] // 2]],
        own_background=CLEAR if CLEAR in palette else own_background,
        peaks=peaks,
    )
    return survey, labels


def _contacts(labels: Labels, palette: list[Colour]) -> Counter[tuple[Colour, Colour]]:
    counts = np.zeros((len(palette), len(palette)), np.int64)
    for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
        differ = first != second
        np.add.at(counts, (first[differ], second[differ]), 1)
    counts += counts.T
    return Counter({(palette[row], palette[column]): int(counts[row, column]) for row, column in np.argwhere(counts)})


def _is_crisp(survey: MaskSurvey, colours: list[Colour]) -> bool:
    """Whether each colour was meant, and none came from smoothing or from an earlier life as a JPEG."""
    outlines = Counter[Colour]()
    for (colour, _), count in survey.contacts.items():
        outlines[colour] += count
    between_marks = sum(count for pair, count in survey.contacts.items() if colours[0] not in pair)
    lie_apart = between_marks <= MOSTLY_APART * survey.contacts.total()  # as numbered objects do, and shades don't
    speckles = [
        colour
        for place, colour in enumerate(colours)
        if outlines[colour] > SPECKLE * survey.areas[colour]
        and any(distance(colour, commoner) <= NOISE for commoner in colours[:place])
    ]
    if any(distance(colour, colours[0]) > FAINT for colour in colours):
        is_noisy = bool(speckles)
    else:  # a class number may be a thin line
        is_noisy = not lie_apart and speckles == colours[1:]
    return not is_noisy and (len(colours) <= FEW_COLOURS or lie_apart)


def _flat_colours(pixels: Pixels) -> list[Colour]:
    """The commonest colour, and then those that fill flat patches and aren't just part of a slope."""
    smoothed = np.asarray(cv2.medianBlur(pixels, 3), np.uint8)
    ranges = cv2.morphologyEx(smoothed, cv2.MORPH_GRADIENT, EDGE)
    is_flat = cv2.inRange(ranges, np.zeros(4), np.full(4, float(FLAT_RANGE))) > 0
    codes, counts = np.unique(packed(smoothed), return_counts=True)
    flat_codes, flat_counts = np.unique(packed(smoothed)[is_flat], return_counts=True)
    colours, remaining = unpacked(codes), np.zeros_like(counts)
    remaining[np.searchsorted(codes, flat_codes)] = flat_counts
    found: list[Colour] = []
    while not found or remaining.any():
        colour = colours[(remaining if found else counts).argmax()]
        distances = np.abs(colours - colour).max(1)
        same, alike = distances <= FLAT_SPREAD, distances <= NOISE + FLAT_SPREAD
        is_sharp = counts[same].sum() >= MIN_SHARPNESS * counts[alike].sum()
        is_isolated = counts[alike].sum() >= MIN_ISOLATION * counts[distances <= 2 * (NOISE + FLAT_SPREAD)].sum()
        if not found or ((is_sharp or is_isolated) and remaining[alike].sum() >= MIN_FLAT_PIXELS):
            found.append(tuple(colour.tolist()))
        remaining[alike] = 0
    return found


def _peaks(pixels: Pixels, background: Colour) -> list[Colour]:
    colours = unpacked(np.unique(packed(pixels)))
    peaks: list[Colour] = []
    while len(colours):
        strengths = np.abs(colours - background).max(1)
        peaks.append(tuple(colours[strengths.argmax()].tolist()))
        colours = colours[(strengths > VIVID) & ~share_a_hue(colours, peaks[-1], background)]
    return peaks
