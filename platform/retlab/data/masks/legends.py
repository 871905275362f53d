"""Which colours of a set of masks are the background, which are classes, and which are only shades of those."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from retlab.data.masks.classes import FIELD, UNNAMED, is_one_structure
from retlab.data.masks.colours import (
    BLACK,
    CLEAR,
    FAINT,
    FEW_COLOURS,
    NOISE,
    VIVID,
    WHITE,
    Colour,
    MaskSurvey,
    colour_name,
    distance,
    palette_of,
    share_a_hue,
)
from retlab.errors import UserError, some_of
from retlab.io.storage import Location

ONE = (1, 1, 1, 255)  # with white and black, the usual ways to write "marked", which one set may mix
VOTES = re.compile(r"vote|soft.?map|probabilit|confidence|agreement", re.IGNORECASE)
RINGING = 96  # grey levels, by which a compressed edge may overshoot
ASK_FOR_BACKGROUND = "Give the unmarked value as --mask-background."
Drawn = tuple[MaskSurvey, Colour]  # a mask that isn't blank, and its background


@dataclass(frozen=True)
class Legend:
    """How to read one mask file."""

    background: Colour
    marks: dict[Colour, str]  # the class of each colour
    classes: tuple[str, ...]  # all that the file speaks for, also where it marks none
    drawn_on: str = "upright"  # or "stored", if it ignores its photograph's EXIF rotation
    is_joined: bool = True  # into the one mask of all findings, against which a filter is tuned


@dataclass
class _Extent:
    """One colour over a set of masks."""

    strength: int = 0  # its distance from the background
    area: int = 0
    outer: int = 0  # the length of its outline against fainter colours
    inner: int = 0  # and against stronger ones

    @property
    def is_thin_edge(self) -> bool:
        """It is under three pixels wide, with a stronger colour on one side and a fainter on the other."""
        return self.inner > 0.4 * self.area and self.outer > 0.5 * self.inner

    @property
    def is_close_ring(self) -> bool:
        """It surrounds a stronger colour that is nearly as large."""
        return 0.75 * self.outer < self.inner < 1.25 * self.outer


def parse_colour(text: str) -> Colour:
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        return (*bytes.fromhex(text.removeprefix("#")), 255)
    if text.isdecimal() and int(text) <= 255:
        return (int(text), int(text), int(text), 255)
    raise UserError(f"--mask-background takes a grey value from 0 to 255, or a colour such as ff0000, not '{text}'.")


def decide_legends(
    name: str, surveys: Mapping[Location, MaskSurvey], given_background: Colour | None
) -> tuple[dict[Location, Legend], str]:
    """The legends of all masks that have one name, and a sentence that tells the user of them."""
    if name == FIELD:
        legends = {file: _field_legend(survey) for file, survey in surveys.items()}
        return legends, f"In the masks of the {FIELD}, the colour at the centre is inside."
    usual, backgrounds = _backgrounds(name, surveys, given_background)
    drawn = {file: survey for file, survey in surveys.items() if not survey.is_blank}
    is_votes = all(VOTES.search(f"{file.parent.name}/{file.name}") for file in surveys)
    levels = _levels([(survey, backgrounds[file]) for file, survey in drawn.items()], is_votes)
    if not levels:
        _refuse_lost_class_numbers(surveys)
    held = [{levels[own] for own in drawn[file].areas.keys() & levels.keys() - {backgrounds[file]}} for file in drawn]
    classes = _classes(name, levels, held)
    unusual = [file for file in drawn if backgrounds[file] != CLEAR and distance(backgrounds[file], usual) > NOISE]
    if unusual and len(set(classes.values())) > 1:
        raise UserError(
            f"{unusual[0]} seems to have the background {colour_name(backgrounds[unusual[0]])}, and other masks "
            f"{colour_name(usual)}, so their classes can't be matched. Save them alike. "
            f"Or, if they are alike, give --mask-background {colour_name(usual)}."
        )
    legends = {}
    for file, survey in surveys.items():
        own = backgrounds[file]
        marks = {colour: classes[level] for colour, level in levels.items() if _can_mark(colour, own, survey)}
        legends[file] = Legend(own, marks, tuple(sorted(set(classes.values()))) or (name,))
    has_shades = any(survey.is_soft or len(survey.areas.keys() - levels.keys()) > 1 for survey in drawn.values())
    return legends, _describe(name, Counter(backgrounds.values()), classes, has_shades)


def _field_legend(survey: MaskSurvey) -> Legend:
    """A field of view may reach the corners, but it always holds the centre."""
    outside = BLACK if survey.is_blank else palette_of(survey.centre, survey.areas)[-1]
    return Legend(outside, {survey.centre: FIELD} if survey.centre != outside else {}, (FIELD,), is_joined=False)


def _backgrounds(
    name: str, surveys: Mapping[Location, MaskSurvey], given: Colour | None
) -> tuple[Colour, dict[Location, Colour]]:
    """The set's background, and each file's, since a set may mix the habits of several tools."""
    opaque = [survey for survey in surveys.values() if survey.own_background != CLEAR]
    if given and opaque and all(distance(given, colour) > NOISE for survey in opaque for colour in survey.areas):
        raise UserError(f"No mask of '{name}' has the value {colour_name(given)}, which --mask-background gives.")
    usual = given or _usual_background(name, [survey for survey in opaque if not survey.is_blank] or opaque)
    known = {usual, BLACK} | {survey.own_background or usual for survey in opaque if not survey.is_blank}

    def background_of(survey: MaskSurvey) -> Colour:
        own = survey.own_background
        if own == CLEAR:
            return CLEAR
        if given or own is None or (survey.is_blank and all(distance(own, other) > NOISE for other in known)):
            return _own_shade_of(usual, survey)
        return own

    return usual, {file: background_of(survey) for file, survey in surveys.items()}


def _own_shade_of(background: Colour, survey: MaskSurvey) -> Colour:
    """Beside strong marks, a nearly black background is the black one. Beside class numbers, it is a class."""
    distances = {colour: distance(colour, background) for colour in survey.areas}
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] <= NOISE and max(distances.values()) > FAINT else background


def _usual_background(name: str, surveys: Sequence[MaskSurvey]) -> Colour:
    corners = Counter(colour for survey in surveys for colour in survey.corners)
    if not corners:
        return BLACK
    commonest = corners.most_common(1)[0][0]
    if _share(corners, commonest) < 2 / 3:
        if _share(corners, BLACK):
            return BLACK
        raise UserError(f"The masks of '{name}' have {_listed(corners)} in their corners. {ASK_FOR_BACKGROUND}")
    areas = sum((survey.areas for survey in surveys), Counter[Colour]())
    if distance(commonest, BLACK) > NOISE and _share(areas, BLACK) > 0.5:
        raise UserError(
            f"The masks of '{name}' have {colour_name(commonest)} in their corners, but are mostly 0. "
            + ASK_FOR_BACKGROUND
        )
    return commonest


def _levels(drawn: Sequence[Drawn], is_votes: bool) -> dict[Colour, Colour]:
    """Each colour that marks something, with the commonest of those that mean the same."""
    extents = _extents(drawn)
    shades = _shades(extents, is_votes)
    levels: dict[Colour, Colour] = {}
    for colour in sorted(extents.keys() - shades, key=lambda colour: (-extents[colour].area, colour)):
        twins = (level for level in levels.values() if _mean_the_same(colour, level, drawn))
        levels[colour] = next(twins, colour) if extents[colour].strength > FAINT else colour
    return levels


def _extents(drawn: Sequence[Drawn]) -> dict[Colour, _Extent]:
    extents: dict[Colour, _Extent] = defaultdict(_Extent)
    for survey, background in drawn:
        palette = palette_of(background, survey.areas)
        for place, colour in enumerate(palette):
            if (strength := distance(colour, background)) > (NOISE if survey.is_soft else 0):
                extent = extents[colour]
                extent.strength = strength
                extent.area += survey.areas[colour]
                extent.outer += sum(survey.contacts[colour, fainter] for fainter in palette[:place])
                extent.inner += sum(survey.contacts[colour, stronger] for stronger in palette[place + 1 :])
    peaks = [(distance(peak, background), peak, background) for survey, background in drawn for peak in survey.peaks]
    for strength, peak, background in sorted(peaks, reverse=True):
        rivals = (extent.strength for colour, extent in extents.items() if share_a_hue(colour, peak, background))
        if strength > max((rival + RINGING for rival in rivals), default=VIVID if extents else FAINT):
            extents[peak] = _Extent(strength, area=1)
    return dict(extents)


def _shades(extents: Mapping[Colour, _Extent], is_votes: bool) -> set[Colour]:
    """The colours that are only steps from the background up to a stronger one."""
    strongest = max((extent.strength for extent in extents.values()), default=0)
    margin = NOISE if strongest > FAINT else 0
    between = {colour: extent for colour, extent in extents.items() if extent.strength < strongest - margin}
    # One ring may be a disc around its cup. Several close ones are the outlines of graders who nearly agree.
    if is_votes or (len(between) > 1 and all(extent.is_close_ring for extent in between.values())):
        return set(between)
    return {colour for colour, extent in between.items() if extent.is_thin_edge}


def _mean_the_same(colour: Colour, level: Colour, drawn: Sequence[Drawn]) -> bool:
    """As 254 in one file and 255 in another do."""
    return distance(colour, level) <= NOISE and not any({colour, level} <= survey.areas.keys() for survey, _ in drawn)


def _classes(name: str, levels: Mapping[Colour, Colour], held: Sequence[set[Colour]]) -> dict[Colour, str]:
    """The class of each level. More levels than classes could be are the numbers of single objects."""
    distinct = sorted(set(levels.values()))
    are_plain = all(level in (ONE, BLACK) or distance(level, WHITE) <= NOISE for level in distinct)
    are_told_apart = any(len(own) > 1 for own in held) or (name == UNNAMED and not are_plain)
    are_classes = 1 < len(distinct) <= FEW_COLOURS and are_told_apart and not is_one_structure(name)
    return {level: f"{name} {colour_name(level)}" if are_classes else name for level in distinct}


def _can_mark(colour: Colour, background: Colour, survey: MaskSurvey) -> bool:
    """Another file's class number would be this one's noise."""
    return distance(colour, background) > (NOISE if survey.is_soft else 0)


def _refuse_lost_class_numbers(surveys: Mapping[Location, MaskSurvey]) -> None:
    for file, survey in surveys.items():
        if set(survey.peaks) - survey.areas.keys():
            raise UserError(
                f"{file} and the masks beside it hold only faint noise. A JPEG can't keep class numbers such as 1 "
                "and 2. Export the masks again as PNG."
            )


def _describe(name: str, backgrounds: Counter[Colour], classes: Mapping[Colour, str], has_shades: bool) -> str:
    start = f"In the masks of '{name}', the background is {_listed(backgrounds)}"
    if len(set(classes.values())) > 1:
        marks = ", ".join(f"{colour_name(level)} is '{own}'" for level, own in classes.items())
    else:
        marks = f"the mark is {some_of(map(colour_name, classes))}" if classes else "nothing is marked"
    shades = " Other shades are soft edges or graders' votes, and count from half." if has_shades else ""
    return f"{start}, and {marks}.{shades}"


def _share(counts: Counter[Colour], colour: Colour) -> float:
    return sum(count for other, count in counts.items() if distance(other, colour) <= NOISE) / counts.total()


def _listed(counts: Counter[Colour]) -> str:
    return " or ".join(colour_name(colour) for colour, _ in counts.most_common(4))
