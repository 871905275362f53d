"""Publishers' layouts. Each declares where its labels are; `reader.py` does the reading for all."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from retlab.data.tasks import Kind


@dataclass(frozen=True)
class FromTable:
    """Fields that a publisher's table gives."""

    image: str  # the column that names the photograph
    fields: Mapping[str, str]  # our name for a column, and the table's. A table must have them all
    also: tuple[str, ...] = ()  # more columns that tell this table from others
    other_columns_are_labels: bool = False
    file_name: Callable[[str], str] = str
    named: str = ""  # a pattern that the table's path must hold


@dataclass(frozen=True)
class FromNames:
    """Fields that a photograph's path gives."""

    pattern: str  # searched in each path, whatever the case. Its named groups are fields


@dataclass(frozen=True)
class Rule:
    """A task made from one field. `derive` gives a cell's class, or None. It never sees an empty cell."""

    field: str
    classes: tuple[str, ...]
    derive: Callable[[Any], int | None] = int
    kind: Kind = "binary"
    text: bool = False  # the field holds words, not numbers
    sample_per_class: int | None = None


@dataclass(frozen=True)
class Layout:
    """How a publisher arranges a data set, and the tasks that it has."""

    title: str
    sources: tuple[FromTable | FromNames, ...]  # where two give a field, the earlier wins
    tasks: Mapping[str, Rule] = field(default_factory=dict)
    sign: str = ""  # a pattern that the labelled photographs' paths hold, where the tables alone could be anyone's
    ignore: str | None = None  # paths of images that aren't photographs
    masks: str | None = None  # paths of masks
    keep: tuple[str, ...] = ()  # fields for the manifest that aren't tasks


def one_of(field: str, classes: Mapping[str, str], kind: Kind = "multiclass", **options: Any) -> Rule:
    """A rule from each class's pattern. The last class that matches wins, so any finding beats `normal`."""

    def derive(text: str) -> int | None:
        matching = [place for place, pattern in enumerate(classes.values()) if re.search(pattern, text, re.IGNORECASE)]
        return matching[-1] if matching else None

    return Rule(field, tuple(classes), derive, kind, text=True, **options)


def sample_classes(classes: list[int | None], size: int) -> list[int | None]:
    """Keep `size` of each class, the same ones on any machine and in any Python."""
    draw, taken = random.Random(0).random, dict.fromkeys(classes, 0)
    kept: list[int | None] = [None] * len(classes)
    for index in sorted(range(len(classes)), key=lambda _: draw()):
        taken[classes[index]] += 1
        kept[index] = classes[index] if taken[classes[index]] <= size else None
    return kept


DR_GRADE = Rule("grade", ("no DR", "mild", "moderate", "severe", "proliferative"), kind="ordinal")
REFERABLE_DR = Rule("grade", ("not referable", "referable DR"), lambda grade: int(grade >= 2))
ANY_DR = Rule("grade", ("no DR", "any DR"), lambda grade: int(grade >= 1))
DR_TASKS = {"referable_dr": REFERABLE_DR, "dr_grade": DR_GRADE}
GRADE_AND_EDEMA = {"grade": "Retinopathy grade", "edema": "Risk of macular edema"}

ODIR_ABOUT_THE_PHOTOGRAPH = "lens dust|low image quality|image offset|no fundus|anterior segment|optic disk photo"
ODIR_FINDINGS = {
    "normal": "normal fundus",
    "other": rf"(^|,) *+(?!normal fundus|{ODIR_ABOUT_THE_PHOTOGRAPH})\w",
    "hypertensive retinopathy": "hypertensive",
    "diabetic retinopathy": "diabetic|proliferative",
    "macular degeneration": "age-related",
    "pathological myopia": "myopi",
    "cataract": "cataract",
    "glaucoma": "glaucoma",
}
ODIR_THREE = {"normal": ODIR_FINDINGS["normal"], "cataract": "cataract", "pathological myopia": "pathological myopia"}
ODIR_PATIENT = {"patient": "ID", "age": "Patient Age", "sex": "Patient Sex"}


def _chaksu_name(cell: str) -> str:
    return re.split(r"(?i)\.(?:jpe?g|png|tiff?)-", cell)[0]  # Image101.jpg-Image101-1.jpg


LAYOUTS = {
    "messidor": Layout(
        "Messidor",
        (FromTable("Image name", GRADE_AND_EDEMA | {"department": "Ophthalmologic department"}),),
        {"any_dr": ANY_DR, "dr_grade": Rule("grade", ("0", "1", "2", "3"), kind="ordinal")},
        keep=("department",),
    ),
    "idrid": Layout(
        "IDRiD",
        (FromTable("Image name", GRADE_AND_EDEMA),),
        DR_TASKS | {"macular_edema": Rule("edema", ("0", "1", "2"), kind="ordinal")},
        sign=r"idrid[^/]*$",
        ignore="groundtruth",
    ),
    "rfmid": Layout(
        "RFMiD",
        (FromTable("ID", {"risk": "Disease_Risk"}, also=("DR", "ARMD"), other_columns_are_labels=True),),
        {
            "dr": Rule("DR", ("no DR", "DR")),
            "amd": Rule("ARMD", ("no AMD", "AMD")),
            "abnormal": Rule("risk", ("normal", "abnormal")),
        },
        sign=r"/\d+\.",
    ),
    "rfmid2": Layout(
        "RFMiD 2.0",
        (FromTable("ID", {"normal": "WNL"}, also=("DR", "ARMD"), other_columns_are_labels=True),),
        {"abnormal": Rule("normal", ("normal", "abnormal"), lambda normal: 1 - normal)},
        sign=r"/\d+\.",
    ),
    "aptos": Layout("APTOS 2019", (FromTable("id_code", {"grade": "diagnosis"}),), DR_TASKS, sign=r"/[0-9a-f]{12}\."),
    "eyepacs": Layout(
        "EyePACS",
        (FromTable("image", {"grade": "level"}), FromNames(r"(^|/)(?P<patient>\d+)_(?P<eye>left|right)\.")),
        DR_TASKS,
        sign=r"/\d+_(left|right)\.",
    ),
    "messidor2": Layout(
        "Messidor-2",
        (FromTable("image_id", {"grade": "adjudicated_dr_grade"}),),
        {"any_dr": ANY_DR} | DR_TASKS,
        sign=r"_pp\.|/im\d+\.",
    ),
    "odir": Layout(
        "ODIR-5K",
        (
            FromTable("Left-Fundus", ODIR_PATIENT | {"keywords": "Left-Diagnostic Keywords"}),
            FromTable("Right-Fundus", ODIR_PATIENT | {"keywords": "Right-Diagnostic Keywords"}),
            FromNames(r"(^|/)(?P<patient>\d+)_(?P<eye>left|right)\."),
        ),
        {
            "diagnosis": one_of("keywords", ODIR_FINDINGS),
            "odir200x3": one_of("keywords", ODIR_THREE, sample_per_class=200),
        },
        keep=("age", "sex"),
    ),
    "refuge": Layout(
        "REFUGE",
        (
            FromTable("ImgName", {"glaucoma": "Glaucoma Label"}),
            FromTable("ImgName", {"glaucoma": "Label(Glaucoma=1)"}),
            FromNames(r"glaucoma/(?P<glaucoma>[gn])\d{4}\."),
        ),
        {"glaucoma": one_of("glaucoma", {"no glaucoma": "^[n0]", "glaucoma": "^[g1]"}, "binary")},
        sign=r"glaucoma/[gn]\d{4}\.|/[vt]\d{4}\.",
        ignore="mask|illustration",
    ),
    "chaksu": Layout(
        "Chákṣu",
        (
            FromTable("Images", {"decision": "Majority Decision"}, file_name=_chaksu_name),
            FromTable("Images", {"decision": "Glaucoma Decision"}, file_name=_chaksu_name, named="majority"),
            FromTable("Images", {"decision": "Glaucoma Decision"}, file_name=_chaksu_name),
        ),
        {"glaucoma": one_of("decision", {"normal": "^normal$", "glaucoma suspect": "^glaucoma"}, "binary")},
        sign=r"bosch|forus|remidio|original_fundus",
        ignore=r"(^|/)[2-6]\.0_",
    ),
    "fives": Layout(
        "FIVES",
        (FromNames(r"original/\d+_(?P<letter>[adgn])\."),),
        {
            "diagnosis": one_of(
                "letter", {"normal": "n", "macular degeneration": "a", "diabetic retinopathy": "d", "glaucoma": "g"}
            )
        },
        sign=r"original/\d+_[adgn]\.",
        masks="ground.?truth/",
    ),
    "synthetic": Layout(
        "retlab's synthetic images",
        (FromTable("image", {"count": "synthetic_lesions", "patient": "patient", "split": "split"}),),
        {"lesions": Rule("count", ("no lesions", "lesions"), lambda count: int(count > 0))},
    ),
    "synthetic-sides": Layout(
        "retlab's synthetic images",
        (FromTable("image", {"side": "synthetic_side", "patient": "patient", "split": "split"}),),
        {"side": one_of("side", {"left eye": "left", "right eye": "right"}, "binary")},
    ),
    "chase": Layout("CHASE_DB1", (FromNames(r"image_(?P<patient>\d\d)(?P<eye>[lr])\."),), masks=r"_(1st|2nd)ho\."),
    "idrid-lesions": Layout(
        "IDRiD's lesions", (FromNames(r"original images/[^/]*/idrid_\d\d\."),), masks="segmentation groundtruths/"
    ),
    "drive": Layout(
        "DRIVE",
        (FromNames(r"(^|/)images/\d\d_(training|test)\."),),
        masks=r"(1st|2nd)_manual/|(^|/)mask/\d\d_(training|test)_mask\.",
    ),
    "hrf": Layout("HRF", (FromNames(r"(^|/)images/\d\d_(h|g|dr)\."),), masks=r"(^|/)(manual1|mask)/\d\d_(h|g|dr)[._]"),
    "stare": Layout("STARE", (FromNames(r"(^|/)im\d{4}\.ppm"),), masks=r"(^|/)im\d{4}\.(ah|vk)\."),
}
