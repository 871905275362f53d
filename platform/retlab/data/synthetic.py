"""Synthetic fundus-like images with known lesions, for the demo, tests and benchmarks. They show no real eye."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from retlab.io.leases import sole_writer
from retlab.io.storage import Location

SyntheticTask = Literal["lesions", "subtle", "side"]
FIELD_RADIUS = 0.47  # lengths are shares of the image's side
OVERSAMPLING, SUBTLE_SCALE = 2, 0.35
SPLIT_CYCLE = ("train",) * 8 + ("val",) * 3 + ("test",)


@dataclass(frozen=True)
class SyntheticEye:
    """A generated image, where its lesions are, and which eye it is."""

    image: Image.Image
    lesion_mask: NDArray[np.bool_]  # [size, size]
    side: str  # a right eye's disc is on the right


def synthetic_eye(seed: int, size: int = 224, lesions: int = 0, lesion_scale: float = 1) -> SyntheticEye:
    """A lit disc with an optic disc, a macula and a vessel tree. A seed keeps its eye whatever the lesions."""
    random = np.random.default_rng(seed)
    y, x = (np.mgrid[:size, :size] + 0.5) / size
    radius = np.hypot(x - 0.5, y - 0.5)
    towards_macula = random.choice([-1, 1])
    disc = np.array([0.5 - towards_macula * 0.24, 0.5]) + random.normal(0, 0.025, 2)

    def spot(centre: NDArray[np.float64], width: float) -> NDArray[np.float64]:
        return np.asarray(np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / width**2)[..., None])

    colour = np.array([0.74, 0.37, 0.17]) * random.uniform(0.88, 1.12, 3)
    pixels = colour * (1 - 1.5 * radius**2)[..., None] * (1 - 0.35 * spot(disc + [towards_macula * 0.3, 0], 0.07))
    pixels += spot(disc, 0.05) * [0.3, 0.45, 0.35]
    pixels *= 1 - _vessels(random, size, disc, towards_macula)[..., None] * [0.25, 0.5, 0.4]
    pixels += random.normal(0, 0.006, pixels.shape)

    lesion_mask = np.zeros((size, size), bool)
    for _ in range(lesions):
        angle, distance = random.uniform(0, 2 * np.pi), 0.36 * np.sqrt(random.random())
        width = lesion_scale * random.uniform(0.016, 0.032)
        shape = spot(0.5 + distance * np.array([np.cos(angle), np.sin(angle)]), width)
        opacity = np.clip(3 * shape - 0.6, 0, 1)
        exudate_or_bleed = [0.98, 0.88, 0.45] if random.random() < 0.6 else [0.33, 0.05, 0.04]
        pixels += opacity * (exudate_or_bleed - pixels)
        lesion_mask |= opacity[..., 0] > 0.5

    pixels *= np.clip((FIELD_RADIUS - radius) * size, 0, 1)[..., None]
    image = Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))
    return SyntheticEye(image, lesion_mask, "left" if towards_macula > 0 else "right")


def write_synthetic_photographs(
    folder: Location, count: int, size: int = 224, held_out: bool = False, task: SyntheticTask = "lesions"
) -> None:
    """Write images, half of them with lesions, and then `synthetic.csv`, which labels them.

    With `held_out`, a quarter of the patients are for validation and a twelfth for testing.
    An untrained encoder finds the usual lesions, but misses `subtle` ones, and can't tell the eye's `side`.
    """
    table, subtle = io.StringIO(), task == "subtle"
    rows = csv.writer(table)
    rows.writerow(["image", "patient", "split", "synthetic_side" if task == "side" else "synthetic_lesions"])
    for index in range(count):
        patient = index // 2
        lesions = (2 + index % 3 if subtle else 3 + index % 7) * (patient % 2)
        name = f"synthetic_{index:06d}.jpg"
        content = io.BytesIO()
        eye = synthetic_eye(index, size, lesions, SUBTLE_SCALE if subtle else 1)
        eye.image.save(content, "JPEG", quality=92)
        (folder / name).write_bytes(content.getvalue())
        split = SPLIT_CYCLE[patient // 2 % len(SPLIT_CYCLE)] if held_out else ""
        rows.writerow([name, patient, split, eye.side if task == "side" else lesions])
    (folder / "synthetic.csv").write_text(table.getvalue())


def cached_synthetic_photographs(
    cache: Location, count: int, size: int, held_out: bool = False, task: SyntheticTask = "lesions"
) -> Location:
    ending = ("-split" if held_out else "") + ("" if task == "lesions" else f"-{task}")
    folder = cache / f"synthetic/{count}x{size}{ending}/synthetic"
    if not (folder / "synthetic.csv").is_file():
        with sole_writer(folder.parent, wait=True):
            if not (folder / "synthetic.csv").is_file():
                write_synthetic_photographs(folder, count, size, held_out, task)
    return folder


def _vessels(
    random: np.random.Generator, size: int, disc: NDArray[np.float64], towards_macula: int
) -> NDArray[np.float64]:
    """Opacity [size, size] of branching random walks that leave the optic disc and arch round the macula."""
    side = size * OVERSAMPLING
    canvas = Image.new("L", (side, side))
    pen = ImageDraw.Draw(canvas)
    ahead = 0 if towards_macula > 0 else np.pi
    branches = [(disc, ahead + turn + random.normal(0, 0.2), -0.065 * turn, 0.014) for turn in (-2.4, -1.3, 1.3, 2.4)]
    while branches:
        point, heading, bend, width = branches.pop()
        while width > 0.003:
            heading += bend + random.normal(0, 0.16)
            following = point + 0.025 * np.array([np.cos(heading), np.sin(heading)])
            pen.line([tuple(point * side), tuple(following * side)], 255, max(1, round(width * side)))
            point, width = following, width * 0.945
            if random.random() < 0.16:
                branches.append((point, heading + random.choice([-0.8, 0.8]), 0, width * 0.6))
    return np.asarray(canvas.filter(ImageFilter.GaussianBlur(side / 500)).reduce(OVERSAMPLING), np.float64) / 255
