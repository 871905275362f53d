"""What is wrong with a data set, one row at a time."""

from __future__ import annotations

from typing import NamedTuple


class Problem(NamedTuple):
    """A row of `problems.csv`."""

    path: str
    problem: str
    detail: str


MEANINGS = {
    "unreadable": "Files that can't be read. They are left out.",
    "packed": "Archives and Parquet shards, whose photographs are left out until you unpack them.",
    "mask": "Masks that lie among the photographs. Those that are named for a photograph are left out.",
    "link": "Links to folders. One that leads back, or to a folder that is read already, isn't followed.",
    "uncropped": "Photographs in which `crop_to_field` found no field on a plain surround. They are stored whole.",
    "no-image": "Labels with no photograph.",
    "no-label": "Photographs with no label. They serve only for pre-training.",
    "no-patient": "Photographs with no patient, among others that have one. Each counts as another person.",
    "positive-class": "Tasks whose positive class is a guess. `retlab prepare --positive` chooses it.",
    "spellings": "Tasks with classes that seem to be spellings of one. Correct values.csv, and give it as --map.",
    "no-majority": "Photographs on which no label had more than half of the graders' votes. They keep a label.",
    "two-scales": "Columns of numbers that seem to be in two units.",
    "duplicate": "Copies of another photograph. Pre-training uses one of each group.",
    "conflicting-labels": "Photographs whose copies or rows disagree. For several rows each, give --grader or --visit.",
    "split-leak": "Copies that lie in different splits.",
    "patient-leak": "Photographs whose patient is in another split too.",
    "blank": "Blank or nearly black photographs. Pre-training leaves them out.",
    "ungradable": "Photographs that seem dark, overexposed, blurred, cut off or not a fundus. They are kept.",
    "shortcut": "Tasks that can be predicted without seeing the retina, so that a high score says little of disease.",
    "no-mask": "Photographs with no mask.",
    "unpaired-mask": "Masks with no photograph.",
    "bad-mask": "Masks that can't be read, don't have their photograph's shape, or mark the whole frame.",
}
