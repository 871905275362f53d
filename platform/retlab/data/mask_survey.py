"""What one mask file shows of its colours. Only the whole set tells which are background, classes or shades."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from retlab.data.mask_pixels import (
    CLEAR,
    EDGE,
    FAINT,
    NOISE,
    VIVID,
    Colour,
    Labels,
    Pixels,
    distance,
    label_pixels,
    packed,
    palette_of,
    share_a_hue,
    unpacked,
)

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
