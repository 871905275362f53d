"""Decoding the image formats that Pillow reads, to upright 8-bit RGB."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from retlab.errors import first_line

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "GIF", "WEBP")
MAX_PIXELS = 160_000_000
UNDECODED_GREY = 128
WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
TIFF_BITS, TIFF_PHOTOMETRIC, TIFF_PLANAR = 258, 262, 284
TURNED, SIDEWAYS = range(2, 9), range(5, 9)  # EXIF orientations


class Unreadable(Exception):
    """The message is the reason, and quotes nothing from the file's header."""


@dataclass(frozen=True)
class Photograph:
    """A decoded file, and the little that is kept of its header."""

    image: Image.Image  # may be smaller than `size`
    size: tuple[int, int]  # the file's width and height, upright
    orientation: int = 1  # EXIF's, by which it was made upright
    eye: str | None = None
    patient: str | None = None  # a pseudonym
    patient_id: str = field(default="", repr=False)  # the header's own, which is never stored

    @property
    def was_turned(self) -> bool:
        return self.orientation in TURNED


def decode_image(file: IO[bytes], long_side: int | None = None, as_mask: bool = False) -> Photograph:
    """With `long_side`, a JPEG is decoded at the smallest of its built-in scales that is at least that large."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's, on large images and odd EXIF
            image: Image.Image = Image.open(file, formats=FORMATS)
            check_pixel_count(image.width * image.height)
            size = image.size
            tiff_orientation = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation, 1)  # `load` applies it
            if long_side is not None:
                image.draft("RGB", reduced_size(size, long_side))
            image.load()
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image = _at_full_depth(image, file)
    except UnidentifiedImageError as error:
        raise Unreadable("not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise Unreadable(f"more than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Unreadable:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise Unreadable(f"damaged or truncated: {first_line(error)}") from error
    if image.format in ("JPEG", "MPO") and _ends_undecoded(image):
        raise Unreadable("damaged or truncated: its last rows are missing")
    image = image if as_mask else to_rgb(image)
    if orientation not in TURNED:
        return Photograph(image, size, tiff_orientation)
    return Photograph(turn_upright(image, orientation), size[::-1] if orientation in SIDEWAYS else size, orientation)


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    """By an EXIF orientation, which may be another file's: a mask takes its photograph's."""
    bare = image.copy()
    bare.info.pop("exif", None)  # Pillow would write all its tags again, and fails on a camera's odd ones
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def _at_full_depth(image: Image.Image, file: IO[bytes]) -> Image.Image:
    """What Pillow gets wrong of 16-bit files. Of colour it keeps the upper byte, which a 12-bit sensor barely uses."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I") and tags.get(TIFF_PHOTOMETRIC) == 0:  # zero is white
        return Image.fromarray(255 - to_8_bits(np.asarray(image)))
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA"):
        return image
    is_dark = max(high for _, high in image.getextrema()[:3]) < 64  # type: ignore[misc]
    if tags.get(TIFF_PLANAR) == 2 and max(tags[TIFF_BITS]) > 8 and (is_dark or image.info["compression"] == "raw"):
        raise Unreadable("a 16-bit TIFF with its colours in separate planes. Save it with them interleaved")
    if not is_dark:
        return image
    import cv2

    file.seek(0)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    deep: Any = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
    is_usable = deep is not None and deep.dtype == np.uint16
    return Image.fromarray(to_8_bits(deep)) if is_usable else image


def _ends_undecoded(image: Image.Image) -> bool:
    """libjpeg fills with grey, and no error, where a file's data runs out before its end marker."""
    first, last = (np.asarray(image.crop((0, row, image.width, row + 1))) for row in (0, image.height - 1))
    return bool((last == UNDECODED_GREY).all() and (first != UNDECODED_GREY).any())


def check_pixel_count(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Unreadable(f"{pixels // 10**6} megapixels, more than the limit of {MAX_PIXELS // 10**6}")


def to_8_bits(values: NDArray[Any], declared_bits: int = 32) -> NDArray[np.uint8]:
    """Sensors fill only the lower bits of a file's 16, so white is the top of the least depth that holds the peak."""
    values = np.nan_to_num(values.astype(np.float32)).clip(0)
    peak = float(values.max())
    white = min(next((top for top in WHITES if peak <= top), peak), 2**declared_bits - 1)
    return np.asarray((values * (255 / white)).round().clip(0, 255), np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(to_8_bits(np.asarray(image)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def reduced_size(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    scale = min(1, long_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
