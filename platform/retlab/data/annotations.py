"""A dataset's masks by class, each beside its photograph at the size that is kept for segmentation."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.field_of_view import field_mask
from retlab.data.masks.classes import DISC, FIELD, KNOWN, SECOND_OBSERVER, UNNAMED, VALUE, VESSELS
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices
from retlab.data.shards import ROWS_PER_GROUP
from retlab.io.records import fingerprint

ALWAYS_IN_VIEW = (VESSELS, SECOND_OBSERVER, DISC)  # an empty mask of these only holds a place
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Annotations:
    """Which classes a dataset's masks mark, and in which photographs."""

    present: dict[str, NDArray[np.float64]]  # by class, for each row of the manifest: 1, 0, or NaN without its mask
    has_mask: NDArray[np.bool_]  # of any class
    fingerprint: str

    @classmethod
    def of(cls, dataset: Dataset) -> Annotations:
        corpus, has_mask = Corpus.of([dataset]), np.array(dataset.manifest["has_mask"])
        rows = np.flatnonzero(has_mask)
        rows = rows[np.lexsort([corpus.row[rows], corpus.shard[rows]])]
        keys: dict[int, list[str]] = {}
        digests = []
        for some in np.split(rows, range(ROWS_PER_GROUP, len(rows), ROWS_PER_GROUP)):
            for row, masks in zip(some, _stored_masks(corpus, some), strict=True):
                keys[row] = [key for key in masks if _name(key) != FIELD]
                digests += [(key, fingerprint(content)) for key, content in masks.items()]
        classes = _class_of_each(keys.values())
        present = {name: np.full(len(has_mask), np.nan) for name in sorted(set(classes.values()))}
        for row, own in keys.items():
            names, marked = set(map(_name, own)), {classes[key] for key in own if key in classes}
            for key, name in classes.items():
                if name in marked or (_name(key) in names and name not in ALWAYS_IN_VIEW):
                    present[name][row] = name in marked
        return cls(present, has_mask, fingerprint(digests))

    def without_mask(self, name: str) -> NDArray[np.bool_]:
        """The photographs that have masks, but none of this class."""
        return self.has_mask & np.isnan(self.present[name])


def view_fingerprints(corpus: Corpus, rows: Indices) -> NDArray[np.bytes_]:
    """Of the large photograph and its field of view, for each of these rows. The others' are empty."""
    fingerprints = np.zeros_like(corpus.fingerprint)
    for row in rows:
        fields = [content for key, content in _stored_masks(corpus, [row])[0].items() if _name(key) == FIELD]
        fingerprints[row] = fingerprint(b"".join([_large_jpeg(corpus, row), *fields]))
    return fingerprints


def read_annotated(corpus: Corpus, index: int, classes: Sequence[str]) -> tuple[Image.Image, Mask, Mask]:
    """A photograph, its field of view [H, W] and its classes [classes, H, W]. Half a pixel's area marks it."""
    image = decode_stored(_large_jpeg(corpus, index))
    (stored,) = _stored_masks(corpus, [index])

    def marked(name: str) -> Mask:
        own = [content for key, content in stored.items() if name in (_name(key), key.replace(VALUE, " "))]
        shares = sum((np.asarray(Image.open(io.BytesIO(content)), np.int32) for content in own), 0)
        return np.broadcast_to(np.greater(shares, 127), image.size[::-1])

    field = marked(FIELD)
    masks = np.array([marked(name) for name in classes], bool).reshape(-1, image.height, image.width)
    return image, field if field.any() else field_mask(image), masks


def _class_of_each(keys: Collection[list[str]]) -> dict[str, str]:
    """By the key of a mask that isn't empty. An older dataset stored each value apart, be it a class or not."""
    names = [[_name(key) for key in own] for own in keys]
    by_value = {name for own in names for name in own if own.count(name) > 1 and name not in KNOWN}
    marked = {key for own in keys for key in own if not key.endswith(VALUE)}
    return {key: key.replace(VALUE, " ") if _name(key) in by_value else _name(key) for key in marked}


def _stored_masks(corpus: Corpus, rows: Indices | Sequence[int]) -> list[dict[str, bytes]]:
    """An older dataset has one mask, of all its classes together."""
    by_class = corpus.read(rows, "class_masks")
    if all(by_class):
        return list(map(dict, by_class))
    return [{f"{UNNAMED}{VALUE}255": joined} for joined in corpus.read(rows, "mask")]


def _large_jpeg(corpus: Corpus, index: int) -> bytes:
    """A photograph without masks is stored at the usual size alone."""
    return bytes(corpus.read([index], "large_image")[0] or corpus.read([index])[0])


def _name(key: str) -> str:
    return key.rpartition(VALUE)[0]
