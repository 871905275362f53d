"""Reading a source's masks twice: to decide how the whole set was drawn, and to store each over its photograph.

A set was drawn either on the upright photographs or, in a tool that ignores EXIF, on their stored pixels.
"""

from __future__ import annotations

import contextlib
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retlab.data.decoding import Photograph, Unreadable, turn_upright
from retlab.data.field_of_view import Box, field_mask, in_pixels
from retlab.data.masks.classes import DISC, FIELD, VALUE
from retlab.data.masks.colours import BLACK, Labels, MaskSurvey, colour_pixels, label_pixels, palette_of, survey_mask
from retlab.data.masks.legends import Legend, decide_legends, parse_colour
from retlab.data.photographs import read_photograph
from retlab.errors import UserError, some_of
from retlab.io.storage import FILE_FAULTS, Location

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
Legends = dict[str, dict[Location, Legend]]  # by photograph, and then by mask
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


Surveyed = dict[Location, tuple[MaskSurvey, Evidence | None]]


@dataclass(frozen=True)
class MaskOptions:
    """`prepare`'s options about masks."""

    folder: Location | None = None
    background: str | None = None
    drawn_on: str | None = None

    def __post_init__(self) -> None:
        if self.drawn_on not in (None, UPRIGHT, STORED):
            raise UserError(f"--masks-drawn-on takes {UPRIGHT} or {STORED}, not '{self.drawn_on}'.")

    @property
    def recorded(self) -> dict[str, str]:
        """Those that were given, for a dataset's record."""
        given = {"mask_background": self.background, "masks_drawn_on": self.drawn_on}
        return {name: value for name, value in given.items() if value}


NO_MASK_OPTIONS = MaskOptions()


def survey_masks(photograph_file: Location, files: Iterable[Location]) -> Surveyed:
    """One photograph's masks. A file that can't be read is passed over here, and reported when it is stored."""
    try:
        with photograph_file.open() as stream:
            photograph = read_photograph(stream, long_side=512)
    except (Unreadable, *FILE_FAULTS):
        return {}
    surveyed: Surveyed = {}
    for file in files:
        with contextlib.suppress(Unreadable, *FILE_FAULTS):
            mask = _open(file)
            survey, labels = survey_mask(colour_pixels(mask.image), file.name.lower().endswith(LOSSY_SUFFIXES))
            ways = _placements(labels, mask, photograph)
            is_in_question = photograph.was_turned and not mask.was_turned
            surveyed[file] = survey, _weigh(ways, photograph) if is_in_question else None
    return surveyed


def legends_of(
    masks: Mapping[str, Mapping[Location, str]], surveyed: Surveyed, options: MaskOptions
) -> tuple[Legends, list[str]]:
    """`masks` has the name of each photograph's masks. Also returns what was decided, in sentences."""
    names = {file: name for own in masks.values() for file, name in own.items()}
    by_name: dict[str, dict[Location, MaskSurvey]] = defaultdict(dict)
    for file, (survey, _) in surveyed.items():
        by_name[names[file]][file] = survey
    evidence = {file: found for file, (_, found) in surveyed.items() if found}
    drawn_on = options.drawn_on or _decide_orientation(evidence)
    background = parse_colour(options.background) if options.background else None
    joined = by_name.keys() - {FIELD, DISC} or {DISC}  # the disc is no fine detail

    legends = {file: Legend(BLACK, {}, ()) for file in names}  # those that can't be read keep this
    notes = []
    for name, surveys in sorted(by_name.items()):
        decided, note = decide_legends(name, surveys, background)
        notes.append(note)
        for file, legend in decided.items():
            legends[file] = replace(legend, drawn_on=drawn_on, is_joined=name in joined)
    if counts := Counter(name for legend in legends.values() for name in legend.classes):
        notes.insert(0, f"The masks mark: {some_of((f'{name} ({count})' for name, count in counts.items()), 32)}.")
    if any(found.fits_both for found in evidence.values()):
        notes.append(
            f"Photographs are turned by their EXIF headers, and their masks were taken as drawn on the {drawn_on} "
            "pixels. --masks-drawn-on chooses the other way."
        )
    return {path: {file: legends[file] for file in own} for path, own in masks.items()}, notes


class PhotographMasks:
    """All of one photograph's masks, upright and at their own sizes."""

    def __init__(self, legends: Mapping[Location, Legend], photograph: Photograph) -> None:
        self._by_class: dict[str, list[Image.Image]] = {}
        self._findings: list[Image.Image] = []
        for file, legend in legends.items():
            labels = _class_numbers(file, legend, photograph)
            for number, name in enumerate(legend.classes, 1):
                self._by_class.setdefault(name, []).append(_where(labels == number))
            if legend.is_joined:
                self._findings.append(_where(labels > 0))

    @property
    def has_findings(self) -> bool:
        """A field of view alone marks nothing."""
        return bool(self._by_class.keys() - {FIELD})

    def joined(self, box: Box, size: tuple[int, int]) -> bytes:
        return _coverage(self._findings, box, size)

    def by_class(self, box: Box, size: tuple[int, int]) -> dict[str, bytes]:
        """A key ends in the mark's value, which an empty mask lacks."""
        stored = {}
        for name, masks in self._by_class.items():
            value = "255" if any(mask.getbbox() for mask in masks) else ""
            stored[f"{name}{VALUE}{value}"] = _coverage(masks, box, size)
        return stored


def _open(file: Location) -> Photograph:
    with file.open() as stream:
        return read_photograph(stream, as_mask=True)


def _class_numbers(file: Location, legend: Legend, photograph: Photograph) -> np.ndarray:
    """[H, W] over the upright photograph: 0 for the background, and from 1 on the legend's classes."""
    mask = _open(file)
    palette = palette_of(legend.background, legend.marks)
    ways = _placements(label_pixels(colour_pixels(mask.image), palette), mask, photograph)
    labels = np.asarray(ways.get(legend.drawn_on) or next(iter(ways.values())))
    if labels.all() and labels.min() == labels.max() and FIELD not in legend.classes:
        raise Unreadable(f"{file.name} marks the whole frame, with no background. Save an empty mask as the others are")
    numbers = [0, *(1 + legend.classes.index(legend.marks[colour]) for colour in palette[1:])]
    return np.asarray(np.array(numbers, np.uint8)[labels])


def _where(marked: np.ndarray) -> Image.Image:
    return Image.fromarray(marked).convert("L")


def _coverage(masks: Sequence[Image.Image], box: Box, size: tuple[int, int]) -> bytes:
    """A PNG of the share of each pixel that any of the masks covers, so that thin vessels survive the reduction."""
    shares = np.zeros(size[::-1], np.uint8)
    for mask in masks:
        reduced = mask.resize(size, Image.Resampling.BOX, in_pixels(box, mask.size))
        shares = np.maximum(shares, np.asarray(reduced))
    Image.fromarray(shares).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _placements(labels: Labels, mask: Photograph, photograph: Photograph) -> dict[str, Image.Image]:
    """The labels over the upright photograph, for each way of drawing them that their shape allows."""
    ways = {UPRIGHT: Image.fromarray(labels)}
    if photograph.was_turned and (not mask.was_turned or not _same_shape(mask.size, photograph.size)):
        ways[STORED] = turn_upright(ways[UPRIGHT], photograph.orientation)
    if fitting := {way: image for way, image in ways.items() if _same_shape(image.size, photograph.size)}:
        return fitting
    raise Unreadable(
        f"it is {mask.size[0]} x {mask.size[1]}, and its photograph {photograph.size[0]} x {photograph.size[1]}"
    )


def _weigh(ways: Mapping[str, Image.Image], photograph: Photograph) -> Evidence:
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


def _decide_orientation(evidence: Mapping[Location, Evidence]) -> str:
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
