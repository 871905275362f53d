"""DICOM photographs. Only their pixels, their eye and a keyed pseudonym of their patient are ever stored."""

from __future__ import annotations

import contextlib
import hmac
import io
import logging
import os
import secrets
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from retlab.data.decoding import Photograph, Unreadable, check_pixel_count, decode_image, to_8_bits

COLOURS = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR", "RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
ISSUER = "@"  # in a pseudonym, between the patient ID's digest and its issuer's
YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344, 1.772], [1.402, -0.714, 0]])
PLAINLY_WRONG = 30  # grey levels, by which a picture is on average unlike any retina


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
            issuer = "".join(filter(str.isalnum, str(header.get("IssuerOfPatientID") or ""))).casefold()
    except Unreadable:
        raise
    except Exception as error:  # the message may quote the header, so only its kind is passed on
        raise Unreadable(
            f"a DICOM file that is damaged, truncated or unusually compressed ({type(error).__name__})"
        ) from None
    pseudonym = pseudonym_of(patient, key) if key and patient else None
    if key and pseudonym and issuer:
        pseudonym += ISSUER + hmac.digest(key, issuer.encode(), "sha256").hex()[:8]
    eye = {"L": "left", "R": "right"}.get(side)
    return Photograph(image, image.size, eye=eye, patient=pseudonym, patient_id=patient)


def pseudonym_of(patient_id: str, key: bytes) -> str:
    return f"dicom-{hmac.digest(key, patient_id.encode(), 'sha256').hex()[:16]}"


def as_patients(pseudonyms: Sequence[str | None]) -> list[str | None]:
    """An issuer stays only where it parts two people with one ID. A file that names none could be of either."""
    issuers = defaultdict(set)
    for pseudonym in filter(None, pseudonyms):
        patient, _, issuer = pseudonym.partition(ISSUER)
        issuers[patient].add(issuer)
    shared = {patient for patient, own in issuers.items() if len(own) > 1 and "" not in own}
    patients = [pseudonym and pseudonym.partition(ISSUER)[0] for pseudonym in pseudonyms]
    return [whole if patient in shared else patient for whole, patient in zip(pseudonyms, patients, strict=True)]


def may_be_one_patient(first: str, second: str) -> bool:
    """Of two pseudonyms, of which either may lack its issuer."""
    return first in (second, second.partition(ISSUER)[0]) or second == first.partition(ISSUER)[0]


def _image(dataset: Any) -> Image.Image:
    from pydicom.pixels import apply_color_lut

    colours, bits = dataset.PhotometricInterpretation, dataset.BitsStored
    if colours not in COLOURS:
        raise Unreadable("a DICOM file whose colours aren't grey, RGB, full-range YBR or a palette")
    pixels, is_ybr = _samples(dataset)
    if colours == "PALETTE COLOR":
        pixels, bits = apply_color_lut(pixels, dataset)[..., :3], 16
    if pixels.dtype != np.uint8 or bits < 8:
        pixels = to_8_bits(pixels.astype(np.float32) - min(0, pixels.min()), bits)
    if pixels.ndim == 3 and colours != "PALETTE COLOR":
        pixels = _as_rgb(pixels, is_ybr)
    return Image.fromarray(255 - pixels if colours == "MONOCHROME1" else pixels).convert("RGB")


def _samples(dataset: Any) -> tuple[NDArray[Any], bool]:
    """The stored values, and whether they are said to be YBR. Headers are often wrong about how they are laid out."""
    from pydicom import encaps, pixels, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    is_ybr = dataset.PhotometricInterpretation in ("YBR_FULL", "YBR_FULL_422")  # JPEG 2000 undoes its own two kinds
    if syntax.is_compressed:  # a codec has its own order of colours, and its own header
        frame = io.BytesIO(encaps.get_frame(dataset.PixelData, 0, number_of_frames=1))
        dataset.PlanarConfiguration = 0
        with contextlib.suppress(UnidentifiedImageError):
            dataset.Columns, dataset.Rows = Image.open(frame, formats=["JPEG", "JPEG2000"]).size
            check_pixel_count(dataset.Columns * dataset.Rows)
        if syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and dataset.BitsAllocated == 8:
            return _jpeg_samples(frame.getvalue(), is_ybr)
        return pixels.pixel_array(dataset, raw=True), is_ybr
    stated = pixels.pixel_array(dataset, raw=True)
    excess = len(dataset.get("PixelData", b"")) - stated.nbytes
    if excess > 1 and excess % stated[:, 0].nbytes == 0:  # whole columns, and so no padding
        raise Unreadable("a DICOM file that holds more pixels than its header says")
    if stated.ndim == 2 or dataset.PhotometricInterpretation == "YBR_FULL_422":
        return stated, is_ybr
    other = pixels.pixel_array(dataset, raw=True, planar_configuration=1 - dataset.PlanarConfiguration)
    return other if _roughness(other) < 0.7 * _roughness(stated) else stated, is_ybr


def _jpeg_samples(content: bytes, header_says_ybr: bool) -> tuple[NDArray[np.uint8], bool]:
    """A JPEG's own markers count before the header."""
    decode_image(io.BytesIO(content), long_side=64)  # refuses one that is cut short
    jpeg: Any = Image.open(io.BytesIO(content), formats=["JPEG"])
    transform, has_jfif = jpeg.info.get("adobe_transform"), "jfif" in jpeg.info
    names = bytes(component[0] for component in jpeg.layer)
    if not has_jfif and (transform == 0 or (transform is None and names == b"RGB")):
        return np.asarray(jpeg), False
    jpeg.draft("YCbCr", jpeg.size)  # so that the decoder converts nothing
    is_subsampled = len({component[1:3] for component in jpeg.layer}) > 1
    return np.asarray(jpeg), has_jfif or transform == 1 or is_subsampled or header_says_ybr


def _as_rgb(samples: NDArray[np.uint8], is_ybr: bool) -> NDArray[np.uint8]:
    """Tools often convert the colours and keep the old header. It is overruled where only the other way is a retina."""
    from pydicom.pixels import convert_color_space

    coarse = samples[::8, ::8].reshape(-1, 3).astype(np.float32)
    as_rgb, as_ybr = _strangeness(coarse), _strangeness((coarse - (0, 128, 128)) @ YBR_TO_RGB)
    stated, other = (as_ybr, as_rgb) if is_ybr else (as_rgb, as_ybr)
    if stated > PLAINLY_WRONG and other < PLAINLY_WRONG / 3:
        is_ybr = not is_ybr
    return np.asarray(convert_color_space(samples, "YBR_FULL", "RGB")) if is_ybr else samples


def _strangeness(colours: NDArray[np.floating]) -> float:
    """[N, 3]: how far they are greener or bluer than they are red, and outside what RGB can show."""
    red, green, blue = colours.T
    not_red = (np.maximum(green, blue) - red).clip(0)
    out_of_gamut = np.abs(colours - colours.clip(0, 255)).max(1)
    return float(np.mean(not_red + out_of_gamut))


def _roughness(pixels: NDArray[Any]) -> float:
    """Colour planes read as interleaved, or the reverse, put distant pixels side by side."""
    step = 3 * (len(pixels) // 150) + 1  # coarse, so that noise counts for little, and never in step with R, G, B
    coarse = pixels[::step, ::step].astype(np.float32)
    return float(sum(np.abs(np.diff(coarse, axis=axis)).mean() for axis in (0, 1)))
