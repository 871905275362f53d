"""Synthetic lesions, planted in real photographs so that a network can learn to find them without labels."""

from __future__ import annotations

import math
from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from retlab.config.lesions import LesionKind
from retlab.data.corpus import Corpus
from retlab.data.photographs import decode_stored

Pixels = NDArray[np.uint8]
Window = tuple[int, int, int]  # a square's top, left and side

REFERENCE_SIDE = 512  # lengths are given in pixels of a photograph of this size
CLUSTER_SPREAD = 10  # the deviation of a cluster's lesions from its centre
THINNEST = 0.7  # pixels. A smaller lesion is drawn this wide and fainter, as reducing a photograph would leave it
FIELD_LEVEL = 14  # the brightest channel exceeds this inside the field of view
HARMONICS = np.array([2, 3, 5])  # of a rough outline
SHEET, SHEET_ROWS, SHEET_CELL = "lesions.png", 5, 192


def plant(
    photograph: Pixels,
    kinds: Mapping[str, LesionKind],
    random: np.random.Generator,
    density: float = 1,
    window: Window | None = None,
) -> tuple[Pixels, NDArray[np.bool_]]:
    """A square photograph, or a window of it, with lesions [S, S, 3], and where each kind is [kinds, S, S]."""
    whole, scale = len(photograph), len(photograph) / REFERENCE_SIDE
    top, left, side = window or (0, 0, whole)
    original = photograph[top : top + side, left : left + side]
    image, masks = original.astype(np.float32), np.zeros((len(kinds), side, side), bool)
    for kind, mask in zip(kinds.values(), masks, strict=True):
        for centre in random.uniform(0, side, (random.poisson(density * kind.clusters * (side / whole) ** 2), 2)):
            if math.dist(centre + np.array([top, left]), (whole / 2, whole / 2)) > kind.reach * whole / 2:
                continue
            change = random.uniform(kind.contrast[0], kind.contrast[1]) * random.uniform(0.8, 1.2, 3) * kind.colour
            count = random.integers(kind.cluster_size) + 1
            for y, x in random.normal(centre, CLUSTER_SPREAD * scale, (count, 2)):
                if 0 <= y < side and 0 <= x < side and original[int(y), int(x)].max() > FIELD_LEVEL:
                    box, opacity = _shape(kind, y, x, scale, side, random)
                    image[box] *= 1 + opacity[..., None] * change
                    mask[box] |= opacity >= opacity.max() / math.e
    return _as_photographed(image, random), masks


def in_cells(masks: NDArray[np.bool_], side: int) -> NDArray[np.bool_]:
    """[..., S, S] to [..., S / side, S / side]: whether a cell holds any part of a lesion."""
    cells = masks.shape[-1] // side
    rows = masks.reshape(*masks.shape[:-2], cells, side, -1).any(-2)
    return np.asarray(rows.reshape(*rows.shape[:-1], cells, side).any(-1))


def contact_sheet(corpus: Corpus, size: int, kinds: Mapping[str, LesionKind]) -> bytes:
    """A PNG of a few photographs at this size: all of each, then its centre, as it is and with each kind alone."""
    random, centre, rows = np.random.default_rng(0), (3 * size // 8, 3 * size // 8, size // 4), []
    for jpeg in corpus.read(random.permutation(len(corpus))[:SHEET_ROWS]):
        photograph = np.asarray(ImageOps.pad(decode_stored(jpeg), (size, size)))
        cells = [plant(photograph, kinds, random)[0], plant(photograph, {}, random, window=centre)[0]]
        for name, kind in kinds.items():
            cells.append(plant(photograph, {name: kind}, random, 80 / kind.clusters, centre)[0])  # five clusters or so
        rows.append(np.hstack([cv2.resize(cell, (SHEET_CELL, SHEET_CELL)) for cell in cells]))
    titles = np.full((24, rows[0].shape[1], 3), 255, np.uint8)
    for column, title in enumerate(["With synthetic lesions", "Centre, with none", *kinds]):
        cv2.putText(titles, title, (column * SHEET_CELL + 4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0))
    return cv2.imencode(".png", np.vstack([titles, *rows])[..., ::-1])[1].tobytes()


def _shape(
    kind: LesionKind, y: float, x: float, scale: float, side: int, random: np.random.Generator
) -> tuple[tuple[slice, slice], NDArray[np.float64]]:
    """One lesion's box, and its opacity there: exp(-(distance / outline) ^ sharpness)."""
    radius = scale * math.exp(random.uniform(*np.log(kind.radius)))
    drawn = max(radius, THINNEST)
    rows, columns = (slice(max(0, int(at - 3 * drawn)), min(side, int(at + 3 * drawn) + 1)) for at in (y, x))
    down, across = np.arange(rows.start, rows.stop)[:, None] + 0.5 - y, np.arange(columns.start, columns.stop) + 0.5 - x
    waves = np.cos(np.arctan2(down, across)[..., None] * HARMONICS + random.uniform(0, 2 * math.pi, 3))
    outline = drawn * (1 + kind.roughness * waves @ random.uniform(0, 0.9 / HARMONICS))
    return (rows, columns), (radius / drawn) ** 2 * np.exp(-((np.hypot(down, across) / outline) ** kind.sharpness))


def _as_photographed(image: NDArray[np.float32], random: np.random.Generator) -> Pixels:
    """Blurred a little and compressed, or clean edges would give the planted lesions away."""
    blurred = cv2.GaussianBlur(image, (0, 0), random.uniform(0.2, 0.6)).round().clip(0, 255).astype(np.uint8)
    jpeg = cv2.imencode(".jpg", blurred[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(82, 99))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))[..., ::-1]
