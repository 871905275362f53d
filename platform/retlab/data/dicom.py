"""DICOM photographs. Only the pixels, the eye and a keyed pseudonym of the patient leave this module."""

from __future__ import annotations

import hmac
import logging
import os
import secrets
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from PIL import Image

from retlab.data.photographs import Photograph, Unreadable, check_pixel_count


def pseudonym_key() -> bytes:
    """The user's secret, which stays out of every dataset. The same key links a patient across datasets."""
    if key := os.environ.get("RETLAB_PSEUDONYM_KEY"):
        return key.encode()
    file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "retlab/pseudonym.key"
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        file.touch(mode=0o600)
        if not file.read_text().strip():
            file.write_text(secrets.token_hex(32))
        return file.read_text().strip().encode()


def read_dicom(file: IO[bytes], key: bytes | None) -> Photograph:
    import pydicom

    logging.getLogger("pydicom").setLevel(logging.CRITICAL)  # its messages quote header values
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = pydicom.dcmread(file, stop_before_pixels=True)
            if "Rows" not in header:
                raise Unreadable("a DICOM file that holds no image")
            if int(header.get("NumberOfFrames") or 1) > 1:
                raise Unreadable("a DICOM file with several frames, such as an OCT volume or a film")
            check_pixel_count(header.Rows * header.Columns)
            file.seek(0)
            image = _image(pydicom.dcmread(file))
            side = str(header.get("ImageLaterality") or header.get("Laterality") or "").strip()
            patient = str(header.get("PatientID") or "").strip()
    except Unreadable:
        raise
    except Exception as error:  # the message may quote the header, so only its kind is passed on
        raise Unreadable(
            f"a DICOM file that is damaged, truncated or unusually compressed ({type(error).__name__})"
        ) from None
    pseudonym = f"dicom-{hmac.digest(key, patient.encode(), 'sha256').hex()[:16]}" if key and patient else None
    return Photograph(image, image.size, eye={"L": "left", "R": "right"}.get(side), patient=pseudonym)


def _image(dataset: Any) -> Image.Image:
    from pydicom.pixels import apply_color_lut

    pixels, bits = dataset.pixel_array, dataset.BitsStored  # pydicom turns YBR into RGB
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
        bits = 8 if pixels.max() < 256 else 16
    if pixels.dtype != np.uint8 or bits != 8:
        low = -(2 ** (bits - 1)) if pixels.min() < 0 else 0
        pixels = ((pixels.astype(np.float32) - low) * (255 / (2**bits - 1))).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels).convert(
        "RGB"
    )
