"""A heat map over its photograph."""

from __future__ import annotations

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SIDE, CAPTION = 448, 26
MAX_OPACITY = 0.8
# The one scale of all maps: full heat is a rise of 0.5 in the log-odds from a hundredth of the picture.
FULL_HEAT = 50


def heat_overlay(pixels: NDArray[np.uint8], heat: NDArray[np.float32], caption: str) -> bytes:
    """A JPEG of what the encoder saw, beside a grey copy that is red, and then yellow, where the score was raised."""
    from matplotlib import font_manager  # slow to import

    seen = np.asarray(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    density = Image.fromarray(heat * heat.size).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    level = (np.asarray(density) / FULL_HEAT).clip(0, 1)[..., None]  # [SIDE, SIDE, 1]
    green = seen[..., 1:2]  # it shows vessels and lesions best
    grey = green * min(3.0, 170 / max(1, np.quantile(green, 0.99)))
    colours = (255, 0, 0) + level * (0, 255, 0)
    opacity = MAX_OPACITY * np.minimum(3 * level, 1)  # so that a small lesion still shows beside a large one
    overlaid = (grey + opacity * (colours - grey)).clip(0, 255).astype(np.uint8)

    page = Image.new("RGB", (2 * SIDE, SIDE + CAPTION))
    page.paste(Image.fromarray(np.hstack([seen, overlaid])), (0, CAPTION))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 15)
    ImageDraw.Draw(page).text((6, 4), f"{' '.join(caption.split())}. For research, not for diagnosis.", "white", font)
    content = io.BytesIO()
    page.save(content, "JPEG", quality=90)
    return content.getvalue()
