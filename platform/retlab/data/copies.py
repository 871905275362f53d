"""Finding copies of a photograph by its vessels and lesions. Perceptual hashes see only the same bright disc.

A signature describes a central disc twice: that of the frame, which no exposure can move, and that of the field
of view, which padding and cropping can't. Two photographs are copies if, in either, both of these agree:

- the detail: the green channel's high-pass map, with its local contrast made even;
- the shading: the ranks of a thumbnail. Eyes with dense cataracts show little detail but the camera's own dust.

Among many photographs, only those whose details hash alike are compared. The hash is the side of random hyperplanes
(Charikar 2002). Unlike a graph index, it has a known chance of missing a pair, whatever the other photographs are:
about 1 in 100 at a cosine of 0.75, and under 1 in 1,000 at 0.8.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retlab.data.field_of_view import WHOLE_FRAME, Box, in_pixels

Signatures = NDArray[np.int8]  # [photographs, 2 discs, detail then shading]
Vectors = NDArray[np.int8]
Pairs = tuple[NDArray[np.intp], NDArray[np.intp]]

SIDE, THUMBNAIL_SIDE = 64, 16
DISC_SHARE = 0.92  # of the box's short side, which leaves out the rim
DETAIL_LENGTH = 256
LOWEST_FREQUENCY = 8  # in half cycles across the disc
MIN_DETAIL = 0.02  # grey levels; a flatter photograph has only exact copies
DETAIL_SIMILARITY, SHADING_SIMILARITY = 0.75, 0.98

BLOCK_ROWS = 4096
MOST_COMPARED = 40_000**2  # pairs. Up to here, hashing would save only seconds
TABLES, WORDS, WORDS_PER_KEY, WORD_BITS = 1408, 384, 4, 5
SKETCH_WORDS, SKETCH_DISTANCE = 24, 46  # of 120 bits, 28 differ at a cosine of 0.75 and 60 at 0, give or take 5
CROWD = 128  # a bucket's pairs grow with its square, and come up again in most tables

_WINDOW = np.clip(6 - np.hypot(*(np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2)) * 12 / SIDE, 0, 1).astype(np.float32)
_IN_THUMBNAIL = np.hypot(*(np.mgrid[:THUMBNAIL_SIDE, :THUMBNAIL_SIDE] - 7.5)) < 7.5
_FREQUENCY = np.hypot(*np.mgrid[:SIDE, :SIDE]).ravel()
_BY_FREQUENCY = np.argsort(_FREQUENCY, kind="stable")
_BAND = _BY_FREQUENCY[_FREQUENCY[_BY_FREQUENCY] >= LOWEST_FREQUENCY][:DETAIL_LENGTH]
SIGNATURE_LENGTH = DETAIL_LENGTH + int(_IN_THUMBNAIL.sum())


def signature(image: Image.Image, field: Box) -> bytes:
    green = image.getchannel("G").convert("F")
    return b"".join(_describe_disc(green, box) for box in (WHOLE_FRAME, field))


def as_signatures(stored: Sequence[bytes]) -> Signatures:
    return np.frombuffer(b"".join(stored), np.int8).reshape(-1, 2, SIGNATURE_LENGTH)


def copy_pairs(first: Signatures, second: Signatures | None = None) -> set[tuple[int, int]]:
    """Copies between two sets, or with i < j within one."""
    others = first if second is None else second

    def in_disc(disc: int) -> set[tuple[int, int]]:
        pairs: set[tuple[int, int]] = set()
        theirs = None if second is None else second[:, disc, :DETAIL_LENGTH]
        for i, j in _near_pairs(first[:, disc, :DETAIL_LENGTH], theirs, DETAIL_SIMILARITY):
            shading = _unit(first[i, disc, DETAIL_LENGTH:]) * _unit(others[j, disc, DETAIL_LENGTH:])
            agrees = shading.sum(1) >= SHADING_SIMILARITY
            pairs.update(zip(i[agrees].tolist(), j[agrees].tolist(), strict=True))
        return pairs

    with ThreadPoolExecutor(2) as pool:
        return set().union(*pool.map(in_disc, range(2)))


def copy_groups(fingerprints: Sequence[str], signatures: Signatures) -> NDArray[np.int64]:
    """A number for each photograph that it shares with its copies, and with their copies."""
    _, first, stored_image = np.unique(np.asarray(fingerprints), return_index=True, return_inverse=True)
    return linked(len(first), list(copy_pairs(signatures[first])))[stored_image]


def independent_units(groups: Sequence[int], patients: Sequence[str | None]) -> NDArray[np.int64]:
    """A number for each photograph that it shares with its copies and its patient's other photographs."""
    return linked(len(groups), equal_key_links(groups) + equal_key_links(patients))


def equal_key_links(keys: Sequence[object]) -> list[tuple[int, int]]:
    first: dict[object, int] = {}
    return [(first.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]


def linked(count: int, links: Sequence[tuple[int, int]]) -> NDArray[np.int64]:
    """The connected component of each of `count` items."""
    ends = np.array(links, np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links), bool), tuple(ends)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _describe_disc(green: Image.Image, box: Box) -> bytes:
    left, top, right, bottom = in_pixels(box, green.size)
    x, y, half = (left + right) / 2, (top + bottom) / 2, DISC_SHARE * min(right - left, bottom - top) / 2
    square = green.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (x - half, y - half, x + half, y + half))
    pixels = np.asarray(square)
    detail = (pixels - ndimage.gaussian_filter(pixels, 2)) * _WINDOW
    typical = float(np.abs(detail).mean())
    if typical < MIN_DETAIL:
        return bytes(SIGNATURE_LENGTH)
    detail /= np.sqrt(ndimage.gaussian_filter(detail**2, 2.5) + (0.1 * typical) ** 2)
    band = fft.dctn(detail).ravel()[_BAND]
    shades = np.asarray(square.reduce(SIDE // THUMBNAIL_SIDE)).round()[_IN_THUMBNAIL]
    centred_ranks = np.sign(shades[:, None] - shades).sum(1) / 2  # ties share their mean rank
    return bytes(np.concatenate([band * (127 / np.abs(band).max()), centred_ranks]).round().astype(np.int8))


def _near_pairs(first: Vectors, second: Vectors | None, cosine: float) -> Iterator[Pairs]:
    """Rows of `first` and of `second`, or with i < j within `first`. A pair may come twice."""
    others = first if second is None else second
    if min(len(first), len(others)) <= BLOCK_ROWS or len(first) * len(others) <= MOST_COMPARED:
        return compared_pairs(first, second, cosine)
    return hashed_pairs(first, second, cosine)


def compared_pairs(first: Vectors, second: Vectors | None, cosine: float) -> Iterator[Pairs]:
    """One block of all the cosines at a time, so that memory doesn't grow with the sets."""
    others = first if second is None else second
    for top in range(0, len(first), BLOCK_ROWS):
        rows = _unit(first[top : top + BLOCK_ROWS])
        for left in range(top if second is None else 0, len(others), BLOCK_ROWS):
            alike = rows @ _unit(others[left : left + BLOCK_ROWS]).T >= cosine
            i, j = np.divmod(np.flatnonzero(alike), alike.shape[1])
            wanted = (top + i < left + j) | (second is not None)
            yield top + i[wanted], left + j[wanted]


def hashed_pairs(first: Vectors, second: Vectors | None, cosine: float) -> Iterator[Pairs]:
    vectors = first if second is None else np.concatenate([first, second])
    candidates, crowded = _candidates(vectors)

    def between_the_sets(i: NDArray[np.intp], j: NDArray[np.intp]) -> Pairs:
        low, high = np.minimum(i, j), np.maximum(i, j)
        wanted = low < high if second is None else (low < len(first)) & (high >= len(first))
        return low[wanted], high[wanted] - (len(vectors) - len(first if second is None else second))

    for start in range(0, len(candidates), BLOCK_ROWS):
        i, j = np.divmod(candidates[start : start + BLOCK_ROWS], len(vectors))
        alike = np.einsum("nd,nd->n", _unit(vectors[i]), _unit(vectors[j])) >= cosine
        yield between_the_sets(i[alike], j[alike])
    for i, j in compared_pairs(vectors[crowded], vectors, cosine):
        yield between_the_sets(crowded[i], j)


def _unit(rows: Vectors) -> NDArray[np.float32]:
    values = rows.astype(np.float32)
    return np.asarray(values / np.linalg.norm(values, axis=1, keepdims=True).clip(1))


def _candidates(vectors: Vectors) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pairs, as i * N + j, that share a bucket in some table. Then the rows that were set aside for their crowd."""
    random, count = np.random.default_rng(0), len(vectors)
    words = _words(vectors, random)
    shifts = WORD_BITS * np.arange(SKETCH_WORDS // 2, dtype=np.int64)[:, None]
    sketches = [(half << shifts).sum(0) for half in np.split(words[:SKETCH_WORDS], 2)]
    row_bits, hashed = count.bit_length(), np.asarray(vectors.any(1))  # a blank vector is near none
    rows, found = np.flatnonzero(hashed), []
    for _ in range(TABLES):
        keys = np.zeros(count, np.int32)
        for word in words[SKETCH_WORDS + random.choice(WORDS - SKETCH_WORDS, WORDS_PER_KEY, replace=False)]:
            keys = keys << WORD_BITS | word
        entries = np.sort((keys if len(rows) == count else keys[rows]).astype(np.int64) << row_bits | rows)
        buckets = entries >> row_bits
        if (is_crowded := buckets[CROWD:] == buckets[:-CROWD]).any():
            kept = ~np.isin(buckets, buckets[CROWD:][is_crowded])
            entries, buckets = entries[kept], buckets[kept]
            rows = np.sort(entries & (1 << row_bits) - 1)
        places, gap = np.flatnonzero(buckets[1:] == buckets[:-1]), 1
        while len(places):
            i, j = (entries[places + step] & (1 << row_bits) - 1 for step in (0, gap))
            distance = np.add(*(np.bitwise_count(sketch[i] ^ sketch[j]) for sketch in sketches))
            near = np.flatnonzero(distance <= SKETCH_DISTANCE)
            found.append(i[near] * count + j[near])
            gap += 1
            places = places[: np.searchsorted(places, len(buckets) - gap)]
            places = places[buckets[places + gap] == buckets[places]]
    hashed[rows] = False
    return np.unique(np.concatenate([np.zeros(0, np.intp), *found])), np.flatnonzero(hashed)


def _words(vectors: Vectors, random: np.random.Generator) -> NDArray[np.uint8]:
    """[WORDS, N]: each holds the sides of five hyperplanes."""
    planes = random.standard_normal((WORD_BITS * WORDS, vectors.shape[1]), np.float32)
    words = np.zeros((WORDS, len(vectors)), np.uint8)
    for top in range(0, len(vectors), BLOCK_ROWS):
        sides = planes @ vectors[top : top + BLOCK_ROWS].astype(np.float32).T > 0
        for bit, side in enumerate(np.split(sides.view(np.uint8), WORD_BITS)):
            words[:, top : top + BLOCK_ROWS] |= side << bit
    return words
