"""What each mask marks, by its name and its folder."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from retlab.data.labels.names import shared_length, split_of_path, without_suffix

VESSELS, SECOND_OBSERVER, FIELD, DISC = "vessels", "vessels of the second observer", "field of view", "optic disc"
LESIONS = {
    "microaneurysms": "ma|micro ?aneurysms?",
    "haemorrhages": "he|ha?emorrhages?",
    "hard exudates": "ex|hard exudates?",
    "soft exudates": "se|cws|soft exudates?|cotton wool spots?",
}
KNOWN = LESIONS | {
    VESSELS: "1stho|manual1?|1st manual|ah|vess|(blood )?vessels?",
    SECOND_OBSERVER: "2ndho|manual2|2nd manual|vk",
    DISC: "od|(optic )?dis[ck]",
    FIELD: "fov|fov masks?|field of view",
}
GENERIC = re.compile(r"\b(masks?|labels?|gt|seg|segmentations?|annotations?|ground ?truths?|training|train|test)\b")
UNNAMED = "mask"
VALUE = "#"  # in a stored key, between a class and a mask's value
# What an eye may lack, and what every eye has. A name that fits both, as `disc haemorrhage` does, is a lesion's.
LESION_WORDS = re.compile(
    r"lesion|aneurysm|ha?emorrh|bleed|exudat|drusen|cotton|atroph|scar|laser|o?edema|neovasc|n(a)?ev(us|i)|detach|"
    r"fibro|pigment|tumou?r|\b(irma|nv[de]?|ppa|ga|cnv|spots?|bright|dark|red)\b"
)
ANATOMY_WORDS = re.compile(r"cup|excavation|dis[ck]|papill|fovea|macula|vess|arter|vein|venul|\b(oc|od|onh|rim|av)\b")


def name_classes(paired: Mapping[str, Sequence[str]], source: str = "") -> dict[str, str]:
    """The class of each mask. Masks with the same addition to their photograph's name, in like folders, share one.

    `source` names the masks' top folder, or their layout. It counts where nothing else names them.
    """
    masks = {mask: photograph for photograph, found in paired.items() for mask in found}
    folders = {mask: [name for name in mask.split("/")[:-1] if not split_of_path(f"{name}/")] for mask in masks}
    shared = shared_length(*folders.values())
    is_alone = all(len(found) == 1 for found in paired.values())  # then folders may be patients or cameras
    names = {}
    for mask, photograph in masks.items():
        own, other = (_plain(without_suffix(path.rpartition("/")[2])) for path in (mask, photograph))
        addition = " ".join(own.split()[shared_length(own.split(), other.split()) :])
        addition, folder = (_telling(text) for text in (addition, " ".join(folders[mask][-1:])))
        known = _known(addition) or _known(folder)
        names[mask] = known or addition or (folder if len(folders[mask]) > shared and not is_alone else "") or UNNAMED
    if VESSELS in names.values() and not is_alone:  # DRIVE and HRF call the field of view just `mask`
        names |= {mask: FIELD for mask, name in names.items() if name == UNNAMED and "mask" in mask.casefold()}
    if set(names.values()) == {UNNAMED}:
        return dict.fromkeys(names, VESSELS if source == "fives" else _known(_telling(source)) or UNNAMED)
    return names


def is_one_structure(name: str) -> bool:
    """Several colours in its masks are then parts of one class."""
    return name in KNOWN or bool(re.fullmatch(r"(optic )?cup|oc|fovea|macula", name))


def _known(text: str) -> str | None:
    return next((name for name, spellings in KNOWN.items() if re.fullmatch(spellings, text)), None)


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _telling(text: str) -> str:
    return " ".join(GENERIC.sub("", re.sub(r"^\d+ (?=\D)", "", _plain(text))).split())
