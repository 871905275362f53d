import io
import struct
import tempfile
import zlib
from pathlib import Path

import cv2
import gdcm
import numpy as np
import pydicom
import pytest
from PIL import Image, ImageOps, TiffImagePlugin
from pydicom import uid

from retlab.data.decoding import Unreadable
from retlab.data.photographs import read_photograph
from retlab.data.synthetic import synthetic_eye
from support.datasets import Prepared

EYE = synthetic_eye(0, 128, lesions=3).image.crop((0, 16, 128, 112))
COLOUR = np.asarray(EYE)
GREY = np.asarray(EYE.convert("L"))
SECRET = "Quixote"


def saved(image, kind, **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def error_of(content, expected=EYE):
    image = read_photograph(io.BytesIO(content)).image
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


def dicom(pixels=COLOUR, colour="RGB", bits=8, syntax=None, frame=None, patient=f"{SECRET}-1", **header):
    """`frame` is the pixels as a codec wrote them. `header` overrides what is true of them."""
    dataset, content = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.OphthalmicPhotography8BitImageStorage, uid.generate_uid()
    dataset.update({"PatientName": SECRET, "PatientID": patient, "StudyDate": "19470929", "ImageLaterality": "R"})
    dataset.set_pixel_data(pixels, colour, bits)
    if syntax == uid.JPEGLosslessSV1:
        frame = lossless_jpeg(dicom(pixels, colour, bits))
    if frame:
        dataset.PixelData, dataset.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([frame]), syntax
    elif syntax and syntax.is_compressed:
        dataset.compress(syntax)
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update(header)
    dataset.save_as(content, enforce_file_format=True)
    return content.getvalue()


def lossless_jpeg(uncompressed):
    reader, change = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax()
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(uncompressed)
        reader.SetFileName(file.name)
        assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    fragment = change.GetOutput().GetDataElement().GetSequenceOfFragments().GetFragment(0)
    return fragment.GetByteValue().GetBuffer().encode(errors="surrogateescape")


def deep(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def tiff(planes, **tags):
    """Uncompressed 16-bit strips, with tags that Pillow wouldn't write."""
    directory, size = TiffImagePlugin.ImageFileDirectory_v2(), planes[0].nbytes
    directory.update({256: 128, 257: 96, 259: 1, 273: tuple(range(0, size * len(planes), size))})
    directory.update({279: (size,) * len(planes)} | {int(tag[1:]): value for tag, value in tags.items()})
    return b"II*\0\x08\0\0\0" + directory.tobytes(8) + b"".join(plane.tobytes() for plane in planes)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "RGB") for kind in ("JPEG", "PNG", "TIFF", "BMP", "PPM", "GIF", "WEBP")]
    + [("JPEG", "CMYK"), ("TIFF", "CMYK"), ("PNG", "RGBA")],
)
def test_every_format_gives_the_picture(kind, mode):
    assert error_of(saved(EYE.convert(mode), kind)) < 4


@pytest.mark.parametrize("kind", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_a_sensors_depth_in_a_sixteen_bit_file_is_scaled(kind, bits, mode):
    pixels = deep(np.asarray(EYE.convert(mode)), bits)
    content = cv2.imencode(kind, pixels if mode == "L" else pixels[..., [2, 1, 0, 3][: len(mode)]])[1]
    assert error_of(content, EYE.convert(mode)) == 0


def test_sixteen_bit_tiffs_that_are_inverted_turned_or_in_planes():
    assert error_of(tiff([deep(255 - GREY, 12)], _258=16, _262=0), Image.fromarray(GREY)) == 0
    colour = {"_258": (16,) * 3, "_262": 2, "_277": 3}
    assert error_of(tiff([deep(COLOUR, 12)], _274=6, **colour), EYE.rotate(-90, expand=True)) == 0
    with pytest.raises(Unreadable, match="separate planes"):
        error_of(tiff(deep(COLOUR, 16).transpose(2, 0, 1), _284=2, **colour))


def test_a_dark_eight_bit_photograph_stays_dark():
    dark = Image.fromarray(COLOUR // 8)
    assert error_of(saved(dark, "PNG"), dark) == error_of(dicom(COLOUR // 8), dark) == 0


def test_transparent_pixels_are_black():
    hidden = Image.new("RGBA", (8, 8), (255, 255, 255, 0))
    assert error_of(saved(hidden, "PNG"), Image.new("RGB", (8, 8))) == 0


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(EYE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert error_of(content, upright) == 0
    assert read_photograph(io.BytesIO(content)).size == ((96, 128) if orientation > 4 else (128, 96))


def with_marker(jpeg, transform=None):
    """Its JFIF marker gives way to Adobe's, or to none."""
    adobe = b"" if transform is None else b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + bytes([transform])
    return jpeg[:2] + adobe + jpeg[4 + int.from_bytes(jpeg[4:6]) :]


FULL_CHROMA = saved(EYE, "JPEG", quality=95, subsampling=0)
RGB_AS_IF_YBR = saved(Image.merge("YCbCr", EYE.split()), "JPEG", quality=95, subsampling=0)
JPEG = {"syntax": uid.JPEGBaseline8Bit, "frame": saved(EYE, "JPEG", quality=95)}
JPEG_2000 = {"syntax": uid.JPEG2000Lossless, "frame": saved(EYE, "JPEG2000", no_jp2=True)}
YBR, PLANES = np.asarray(EYE.convert("YCbCr")), COLOUR.transpose(2, 0, 1).tobytes()
DICOMS = {
    "interleaved": {},
    "in planes": {"PixelData": PLANES},
    "YBR": {"pixels": YBR, "colour": "YBR_FULL"},
    "implicit": {"syntax": uid.ImplicitVRLittleEndian},
    "deflated": {"syntax": uid.DeflatedExplicitVRLittleEndian},
    "RLE": {"syntax": uid.RLELossless},
    "RLE of YBR": {"syntax": uid.RLELossless, "pixels": YBR, "colour": "YBR_FULL"},
    "JPEG": JPEG | {"PhotometricInterpretation": "YBR_FULL_422"},
    "JPEG called YBR_FULL": JPEG | {"PhotometricInterpretation": "YBR_FULL"},
    "JPEG called RGB": JPEG,
    "JPEG of RGB": JPEG | {"frame": saved(EYE, "JPEG", quality=95, keep_rgb=True)},
    "JPEG of RGB called YBR": JPEG
    | {"frame": saved(EYE, "JPEG", quality=95, keep_rgb=True), "PhotometricInterpretation": "YBR_FULL_422"},
    "Adobe's YBR called RGB": JPEG | {"frame": with_marker(JPEG["frame"], 1)},
    "Adobe's YBR": JPEG | {"frame": with_marker(FULL_CHROMA, 1), "PhotometricInterpretation": "YBR_FULL"},
    "unmarked subsampled JPEG called RGB": JPEG | {"frame": with_marker(JPEG["frame"])},
    "unmarked JPEG of YBR called RGB": JPEG | {"frame": with_marker(FULL_CHROMA)},
    "unmarked JPEG of RGB": JPEG | {"frame": with_marker(RGB_AS_IF_YBR)},
    "JPEG of RGB marked as JFIF": JPEG | {"frame": RGB_AS_IF_YBR},
    "decompressed, but still called YBR": {"PhotometricInterpretation": "YBR_FULL"},
    "YBR called RGB": {"pixels": YBR, "colour": "RGB"},
    "JPEG 2000 of YBR called YBR_FULL": JPEG_2000
    | {"frame": saved(EYE, "JPEG2000", no_jp2=True, mct=1), "PhotometricInterpretation": "YBR_FULL"},
    "JPEG with swapped sides": JPEG | {"PhotometricInterpretation": "YBR_FULL_422", "Rows": 128, "Columns": 96},
    "progressive JPEG": JPEG
    | {"frame": saved(EYE, "JPEG", quality=95, progressive=True), "PhotometricInterpretation": "YBR_FULL_422"},
    "extended JPEG": JPEG | {"syntax": uid.JPEGExtended12Bit, "PhotometricInterpretation": "YBR_FULL_422"},
    "lossless JPEG": {"syntax": uid.JPEGLosslessSV1},
    "lossless JPEG of 12 bits": {"syntax": uid.JPEGLosslessSV1, "pixels": deep(COLOUR, 12), "bits": 16},
    "JPEG-LS": {"syntax": uid.JPEGLSLossless},
    "JPEG 2000": JPEG_2000,
    "JPEG 2000 with swapped sides": JPEG_2000 | {"Rows": 128, "Columns": 96},
    "JPEG 2000 of YBR": JPEG_2000
    | {"frame": saved(EYE, "JPEG2000", no_jp2=True, mct=1), "PhotometricInterpretation": "YBR_RCT"},
}


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("kind", DICOMS)
def test_dicom_gives_the_picture_whatever_its_header_says_of_planes(kind, planar):
    is_lossy = DICOMS[kind].get("syntax") in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) or "colour" in DICOMS[kind]
    assert error_of(dicom(**DICOMS[kind], PlanarConfiguration=planar)) <= 2.5 * is_lossy


@pytest.mark.parametrize("side", [150, 288, 451, 900])
def test_planes_are_told_from_interleaved_colours_at_any_size(side):
    large = EYE.resize((side * 4 // 3, side))
    for content in (large.tobytes(), np.asarray(large).transpose(2, 0, 1).tobytes()):
        assert error_of(dicom(np.asarray(large), PixelData=content), large) == 0


@pytest.mark.parametrize(("filled", "declared"), [(8, 12), (8, 16), (10, 16), (12, 12), (12, 16), (14, 16), (16, 16)])
def test_dicom_is_scaled_from_the_depth_that_it_fills(filled, declared):
    grey, signed = Image.fromarray(GREY), (deep(GREY, filled).astype(int) - 2 ** (filled - 1)).astype(np.int16)
    assert error_of(dicom(deep(COLOUR, filled), "RGB", declared)) == 0
    assert error_of(dicom(deep(255 - GREY, filled), "MONOCHROME1", declared), grey) == 0
    assert error_of(dicom(signed, "MONOCHROME2", declared), grey) == 0


@pytest.mark.parametrize("kept", [(0, 1, 0), (0, 0, 1), (1, 0, 0)])
def test_a_dicom_of_one_colour_channel_keeps_it(kept):
    pixels = COLOUR * np.array(kept, np.uint8)
    assert error_of(dicom(pixels), Image.fromarray(pixels)) == 0


def test_issuers_part_one_patient_number_only_where_all_its_files_name_one(tmp_path):
    files = {"a": ("1", "St Ann"), "b": ("1", "ST. ANN"), "c": ("1", "Other"), "d": ("2", "St Ann"), "e": ("2", "")}
    (source := tmp_path / "source").mkdir()
    for name, (patient, issuer) in files.items():
        (source / name).write_bytes(dicom(patient=patient, IssuerOfPatientID=issuer))
    patient = {path: row["patient"] for path, row in Prepared(source, tmp_path / "out").rows.items()}
    assert patient["a"] == patient["b"] != patient["c"]
    assert patient["d"] == patient["e"] != patient["a"]
    assert "ann" not in repr(patient).casefold()


def test_dicom_with_a_palette():
    indexed = EYE.quantize(256)
    table = np.resize(indexed.getpalette(), (256, 3)).astype(np.uint16) * 257
    header = {}
    for name, values in zip(("Red", "Green", "Blue"), table.T, strict=True):
        header[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        header[f"{name}PaletteColorLookupTableData"] = values.tobytes()
    assert error_of(dicom(np.asarray(indexed), "PALETTE COLOR", **header), indexed) == 0


@pytest.mark.parametrize(
    "fault",
    [
        {"pixels": YBR, "PhotometricInterpretation": "YBR_PARTIAL_420"},
        JPEG | {"frame": JPEG["frame"][:2000] + b"\xff\xd9"},
        {"Columns": 120},
    ],
    ids=["other colours", "cut short", "too narrow"],
)
def test_dicom_that_cant_be_read_rightly_is_reported(fault):
    with pytest.raises(Unreadable):
        read_photograph(io.BytesIO(dicom(**fault)))


def framed(surround):
    """A round field of 96 pixels, off the centre of a wide frame."""
    eye, frame = synthetic_eye(0, 96).image, Image.fromarray(np.resize(surround, (130, 220, 3)).astype(np.uint8))
    frame.paste(eye, (40, 20), eye.getchannel("R").point(lambda red: 255 * (red > 60)))
    return frame


def test_a_plain_surround_of_any_colour_is_cropped_and_any_other_reported(tmp_path):
    noise = np.random.default_rng(0).normal(size=(130, 220, 3))
    plain = {"black": 0, "grey": 110, "pale": 225, "white": 255, "blue": (40, 60, 140), "noisy": 110 + 1.5 * noise}
    others = {"speckled": 128 + 25 * noise, "shaded": np.linspace(0, 250, 220).repeat(3)}
    (source := tmp_path / "source").mkdir()
    for name, surround in (plain | others).items():
        framed(surround).save(source / f"{name}.jpg", quality=90)
    prepared = Prepared(source, tmp_path / "out", crop_to_field=True)
    assert set(prepared.problems("uncropped")) == {f"{name}.jpg" for name in others}
    for name in plain:
        assert Image.open(io.BytesIO(prepared.stored(f"{name}.jpg"))).size == pytest.approx((92, 92), abs=6), name


@pytest.mark.parametrize(
    "kind", ["JPEG", "PNG", "TIFF", "BMP", "PPM", "GIF", "WEBP", "DICOM", "JPEG with an end marker"]
)
def test_a_truncated_file_is_reported_not_padded(kind):
    whole = dicom() if kind == "DICOM" else saved(EYE, kind.split()[0])
    with pytest.raises(Unreadable):
        read_photograph(io.BytesIO(whole[: len(whole) * 2 // 3] + b"\xff\xd9" * ("marker" in kind)))


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = bytearray(saved(EYE, "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(Unreadable, match="limit of 160"):
        read_photograph(io.BytesIO(content))


def test_a_wide_field_image_of_100_megapixels_is_decoded_at_reduced_size():
    photograph = read_photograph(io.BytesIO(saved(Image.new("L", (10_000, 10_000), 90), "JPEG")), long_side=512)
    assert (photograph.size, photograph.image.size) == ((10_000, 10_000), (1250, 1250))


def test_no_header_text_is_stored_and_the_pseudonym_depends_on_the_key(tmp_path, monkeypatch):
    source, exif = tmp_path / "source", Image.Exif()
    source.mkdir()
    exif[0x010E] = SECRET
    (source / "a.jpg").write_bytes(saved(EYE, "JPEG", exif=exif, comment=SECRET, xmp=SECRET.encode()))
    (source / "IM0001").write_bytes(dicom())
    (source / "1.2.840.99").write_bytes(dicom())
    (source / "other.dcm").write_bytes(dicom(patient="2"))
    (source / "cut.dcm").write_bytes(dicom()[:3000])
    (source / "README").write_text("no photograph")
    first = Prepared(source, tmp_path / "first")
    everything = (tmp_path / "first/shards/00000.parquet").read_bytes() + repr([first.rows, first.audit]).encode()
    assert SECRET.encode() not in everything
    assert b"19470929" not in everything
    assert list(first.problems("unreadable")) == ["cut.dcm"]
    assert first.rows["IM0001"]["eye"] == "right"
    assert first.rows["IM0001"]["patient"] == first.rows["1.2.840.99"]["patient"] != first.rows["other.dcm"]["patient"]

    assert Prepared(source, tmp_path / "again").rows["IM0001"]["patient"] == first.rows["IM0001"]["patient"]
    monkeypatch.setenv("RETLAB_PSEUDONYM_KEY", "another site's")
    assert Prepared(source, tmp_path / "other").rows["IM0001"]["patient"] != first.rows["IM0001"]["patient"]
