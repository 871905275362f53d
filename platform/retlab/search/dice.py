"""How well the high-frequency filter finds vessels or lesions, on photographs and on altered copies."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from retlab.config.search import SearchSettings
from retlab.config.settings import FrequencySettings
from retlab.data.dataset import Dataset
from retlab.data.photographs import decode_stored
from retlab.data.read_plan import Indices
from retlab.data.selection import rows_in
from retlab.data.shards import read_rows, shard_file
from retlab.encoders.preprocessing import Preprocessing
from retlab.errors import UserError
from retlab.frequency.scores import high_frequency_map, token_scores, top_count, top_tokens
from retlab.search.journal import Report, Trial
from retlab.search.space import Space
from retlab.stats.bootstrap import Floats

Pixels = NDArray[np.uint8]
# A search on one camera's pure black surround picks a field-of-view threshold that fails on any other.
# So each photograph is also scored with these ranges of the surround's grey level and of exposure.
COPIES = {"dim": ((5, 15), (0.6, 1)), "grey surround": ((15, 35), (0.9, 1.4))}
VERSIONS = ("original", *COPIES)
SURROUND_NOISE = (2, 5)  # grey levels
SURROUND_BELOW = 0.05  # of the brightest value


@dataclass(frozen=True)
class Masked:
    """Some of one dataset's photographs, padded to a square."""

    images: Pixels  # [versions, N, S, S, 3]
    coverage: Pixels  # [N, S, S]: the share of each pixel that the mask covers, of 255
    per_token: Floats  # [N, tokens]: the same for each patch, of 1
    patients: Indices  # [N]
    patch_size: int

    def dice(self, settings: FrequencySettings, level: str) -> Floats:
        """[versions, N]. The mask is fractional, so that a thin vessel counts for its area."""
        truth = self.per_token if level == "token" else self.coverage.reshape(len(self.coverage), -1) / 255
        scores = []
        for images in self.images:
            chosen = self.chosen(images, settings, level)
            scores.append(2 * np.take_along_axis(truth, chosen, 1).sum(1) / (chosen.shape[1] + truth.sum(1)))
        return np.array(scores)

    def chosen(self, images: Pixels, settings: FrequencySettings, level: str) -> Indices:
        """[N, k] indices of tokens, or of pixels."""
        if level == "token":
            return top_tokens(token_scores(images, self.patch_size, settings), settings.ratio)
        count = top_count(images[0, ..., 0].size, settings.ratio)
        maps = (high_frequency_map(image, settings).ravel() for image in images)
        return np.stack([np.argpartition(magnitude, -count)[-count:] for magnitude in maps])


@dataclass(frozen=True)
class MaskedDataset:
    """One dataset's masked photographs, split for a filter search."""

    searched: Masked
    held_out: Masked
    empty_masks: int


def search_metrics(sets: Sequence[Masked], settings: FrequencySettings, level: str) -> dict[str, float]:
    """`dice` is the mean over datasets, versions and photographs."""
    by_version = np.mean([masked.dice(settings, level).mean(1) for masked in sets], 0)
    names = [f"dice_{version.replace(' ', '_')}" for version in VERSIONS]
    return {"dice": float(by_version.mean())} | dict(zip(names, by_version.tolist(), strict=True))


def read_masked(dataset: Dataset, size: int, patch_size: int, options: SearchSettings, seed: int) -> MaskedDataset:
    """Patients of a `val` or `test` split are held out, or else a random share of them."""
    manifest, random = dataset.manifest, np.random.default_rng(seed)
    rows = np.flatnonzero(manifest["has_mask"].to_numpy())
    if not len(rows):
        raise UserError(
            f"{dataset.name} has no masks. Add them with `retlab prepare PHOTOS --masks FOLDER --out DATASET`."
        )
    marked = np.array([row for row in rows.tolist() if _mask(dataset, row).getbbox()], np.int64)
    units = dataset.units[marked]
    if len(patients := np.unique(units)) < 2:
        raise UserError(f"{dataset.name} needs masks that aren't empty for two patients, so that one can be held out.")
    _, in_held_splits = rows_in(dataset, "val", "test")
    held = np.isin(units, dataset.units[in_held_splits])
    if held.all() or not held.any():
        count = np.clip(round(options.held_out * len(patients)), 1, len(patients) - 1)
        held = np.isin(units, random.permutation(patients)[:count])
    sides = (np.sort(random.permutation(side)[: options.max_photographs]) for side in (marked[~held], marked[held]))
    searched, held_out = (_read(dataset, side, size, patch_size, random) for side in sides)
    return MaskedDataset(searched, held_out, len(rows) - len(marked))


def as_another_camera(image: Pixels, level: float, exposure: float, random: np.random.Generator) -> Pixels:
    brightest = image.max(2, keepdims=True)
    surround = level + random.normal(0, random.uniform(*SURROUND_NOISE), brightest.shape)
    changed = np.where(brightest <= SURROUND_BELOW * brightest.max(), surround, image * exposure)
    return np.asarray(changed.clip(0, 255).round(), np.uint8)


def _read(dataset: Dataset, rows: Indices, size: int, patch_size: int, random: np.random.Generator) -> Masked:
    square, images, coverage = Preprocessing(size), [], []
    for row in rows:
        photograph = decode_stored(_stored(dataset, row, "image"), size)
        original = square.pixels(photograph)
        in_frame = square.pixels(Image.new("RGB", photograph.size, "white")) > 0  # the padding is black on any camera
        draws = ((random.uniform(*level), random.uniform(*exposure)) for level, exposure in COPIES.values())
        images.append([original, *(as_another_camera(original, *draw, random) * in_frame for draw in draws)])
        coverage.append(Preprocessing(size, interpolation="box").pixels(_mask(dataset, row)))
    masks, grid = np.stack(coverage), size // patch_size
    per_token = masks.reshape(-1, grid, patch_size, grid, patch_size).mean((2, 4)).reshape(len(rows), -1) / 255
    return Masked(np.stack(images, 1), masks, per_token, dataset.units[rows], patch_size)


def _mask(dataset: Dataset, row: int) -> Image.Image:
    return Image.open(io.BytesIO(_stored(dataset, row, "mask")))


def _stored(dataset: Dataset, row: int, column: str) -> bytes:
    shard, place = (dataset.manifest[name][row].as_py() for name in ("shard", "row"))
    return bytes(read_rows([(shard_file(dataset.folder, shard), place)], column)[0])


def filter_trial(space: Space, sets: list[Masked], trial: Trial) -> Report:
    cv2.setNumThreads(1)
    frequency = space.settings(trial.values).frequency
    return Report(search_metrics(sets, frequency, space.options.dice_level), end="finished")
