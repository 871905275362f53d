"""Telling masks from photographs, and pairing the two by name."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from retlab.data.decoding import Unreadable
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.labels.names import EYES, nearest, split_of_path, without_suffix, words
from retlab.data.masks.colours import FEW_COLOURS, NOISE
from retlab.data.photographs import read_photograph
from retlab.data.problems import Problem
from retlab.errors import UserError, some_of
from retlab.io.storage import FileEntry, Location

LAST_WORD = re.compile(r"(.+?)[-_. ]+([^-_. ]+)")
PHOTOGRAPH_SUFFIX = re.compile(r"[-_. ](training|train|test|image|img|original)$")  # DRIVE's 21_training, 21_manual1
DISC_FOLDER = re.compile(r"\bdis[ck]s?/", re.IGNORECASE)
MASK_WORDS = {"mask", "masks", "label", "labels", "gt", "seg", "annotation", "annotations", "truth", "groundtruth"}
STRAY_MASK = "it is a mask, not a photograph. To use masks, give their folder, or the whole source, as --masks"


def is_mask(image: Image.Image) -> bool:
    """A few flat colours or, once smoothed or compressed, black and white with other shades only along their edges."""
    if colours := image.getcolors(FEW_COLOURS):
        brightest = max(np.max(colour) for _, colour in colours)
        return 1 < len(colours) <= (FEW_COLOURS if brightest > NOISE else 4)  # more are a dark photograph's shades
    pixels = np.asarray(image)[:: (step := max(1, max(image.size) // 128)), ::step]
    shaded = ((pixels > NOISE) & (pixels < 255 - NOISE)).any(2)
    bright = (pixels.max(2) > 127).any() and (pixels.min(2) <= NOISE).any()
    return bool(bright and ndimage.minimum_filter(shaded, 5).mean() < 0.005)


def stray_masks(folder: Location, images: Sequence[FileEntry], are_expected: bool = False) -> set[str]:
    """Masks that are named for another image, found before they can take its label or make their folder a class.

    Of those with one folder name, addition and extension, only the largest is opened: photographs are larger.
    Where masks `are_expected`, a folder or an addition such as `mask` is enough, and a layout's masks count too.
    """
    of_a_layout = re.compile("|".join(filter(None, (layout.masks for layout in LAYOUTS.values()))), re.IGNORECASE)
    stems = Counter(stem for file in images for stem in _photograph_stems(file.path))
    stems.update(_without_common_addition([file.path for file in images]).values())
    alike = defaultdict(list)
    for file in images:
        own, extension = _stem(file.path), file.path.rpartition(".")[2].lower()
        cuts = list(re.finditer(r"[-_. ]+", own))
        parts = [own, *(own[: cut.start()] for cut in reversed(cuts)), *(own[cut.end() :] for cut in cuts)]
        shared = next((part for part in parts if stems[part] > (part == own)), None)
        if shared is not None and file.size and (are_expected or not of_a_layout.search(file.path)):
            alike[re.sub(r"\d+", "", file.path.rpartition("/")[0]), own.replace(shared, ""), extension].append(file)
    telling = {word for word in MASK_WORDS if not all(word in words(file.path) for file in images)}
    strays = set()
    for files in alike.values():
        are_called_masks = bool(telling.intersection(words(files[0].path)))
        if (are_expected and are_called_masks) or _look_like_masks(folder, files, if_blank=are_called_masks):
            strays |= {file.path for file in files}
    return strays if len(strays) < len(images) else set()


def _look_like_masks(folder: Location, files: Sequence[FileEntry], if_blank: bool) -> bool:
    """A file of one colour tells nothing, so the next is opened."""
    for file in sorted(files, key=lambda file: -file.size):
        try:
            with (folder / file.path).open() as stream:
                image = read_photograph(stream, long_side=512).image
        except (Unreadable, UserError, OSError):
            return False  # it is reported with its shard
        if not image.getcolors(1):
            return is_mask(image)
    return if_blank


def pair_masks(photographs: Sequence[str], masks: Sequence[str]) -> tuple[dict[str, list[str]], list[Problem]]:
    by_stem = defaultdict(list)
    for path in photographs:
        for stem in _photograph_stems(path):
            by_stem[stem].append(path)
    whole_stems = set(by_stem)
    for path, stem in _without_common_addition(photographs).items():
        if stem not in whole_stems:
            by_stem[stem].append(path)
    paired, problems = defaultdict(list), []
    for mask in masks:
        own = [_stem(mask)]
        own += [re.sub(r"[-_. ]od$", "", own[0])] if DISC_FOLDER.search(mask) else []  # elsewhere, OD is the right eye
        candidates = next((by_stem[stem] for name in own for stem in _shorter_stems(name) if stem in by_stem), [])
        split = split_of_path(mask)
        candidates = nearest([path for path in candidates if not split or split_of_path(path) in (None, split)], mask)
        if len(candidates) == 1:
            paired[candidates[0]].append(mask)
        else:
            problems.append(
                Problem(
                    mask,
                    "unpaired-mask",
                    f"it could be for {some_of(candidates)}" if candidates else "no photograph has its name",
                )
            )
    if masks:
        problems += [Problem(path, "no-mask", "no mask has its name") for path in photographs if path not in paired]
    return dict(paired), problems


def _stem(path: str) -> str:
    return without_suffix(without_suffix(path.rpartition("/")[2])).casefold()


def _photograph_stems(path: str) -> set[str]:
    return {_stem(path), PHOTOGRAPH_SUFFIX.sub("", _stem(path))}


def _without_common_addition(paths: Sequence[str]) -> dict[str, str]:
    """The stems of those that end in a word that many do, as `01_fundus` or nnU-Net's `case_001_0000`."""
    parts = {path: match.groups() for path in paths if (match := LAST_WORD.fullmatch(_stem(path)))}
    counts = Counter(word for _, word in parts.values())
    common = {
        word
        for word, count in counts.items()
        if (count == len(paths) or count >= max(2, len(paths) / 3))
        and (word == "0000" or word.isalpha())
        and word not in EYES
    }
    return {path: stem for path, (stem, word) in parts.items() if word in common}


def _shorter_stems(stem: str) -> Iterator[str]:
    """Without one suffix after another. A number or an eye is no suffix: it names another photograph."""
    yield stem
    while (match := LAST_WORD.fullmatch(stem)) and not match[2].isdecimal() and match[2] not in EYES:
        yield (stem := match[1])
