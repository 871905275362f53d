"""Masks as annotators' tools save them. The right answer is always what was drawn."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from retlab.data.synthetic import synthetic_eye
from retlab.errors import UserError
from support.datasets import Prepared

SIDE = 160
DISC, CUP, SPOT = (30, 50, 90, 110), (45, 65, 75, 95), (105, 40, 130, 65)
EYE = synthetic_eye(0, SIDE).image
CLEAR = (0, 0, 0, 0)


def drawn(background, *shapes, mode="L", size=(SIDE, SIDE)):
    """`shapes` are pairs of an ellipse's box and its value."""
    mask = Image.new(mode, size, background)
    for box, value in shapes:
        ImageDraw.Draw(mask).ellipse(box, fill=value)
    return mask


def area(*boxes, without=()):
    return np.asarray(drawn(0, *((box, 1) for box in boxes), *((box, 0) for box in without))) > 0


def compressed(mask, quality):
    mask.save(content := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(content)


def inset(box, pixels):
    return box[0] + pixels, box[1] + pixels, box[2] - pixels, box[3] - pixels


def dice(found, wanted):
    return 2 * (found & wanted).sum() / (found.sum() + wanted.sum()) if wanted.any() else float(not found.any())


def stored(prepared, path):
    masks = prepared.stored(path, "class_masks")
    return {key.partition("#")[0]: np.asarray(Image.open(io.BytesIO(png))) > 127 for key, png in masks}


@pytest.fixture
def prepare(tmp_path):
    def call(masks, name="masks/eye{}.png", **options):
        (tmp_path / "photos").mkdir(exist_ok=True)
        for number, mask in enumerate(masks):
            EYE.save(tmp_path / f"photos/eye{number}.jpg")
            (file := tmp_path / name.format(number)).parent.mkdir(exist_ok=True)
            mask.save(file)
        return Prepared(tmp_path / "photos", tmp_path / "out", masks=file.parent, **options)

    return call


def noisy(mask):
    noise = np.random.default_rng(0).integers(0, 6, (SIDE, SIDE), np.uint8)
    return Image.fromarray(np.maximum(np.asarray(mask), noise))


ONE_CLASS = {
    "black on white": lambda shapes: drawn(255, *((box, 0) for box in shapes)),
    "0 and 1": lambda shapes: drawn(0, *((box, 1) for box in shapes)),
    "1 and 2": lambda shapes: drawn(1, *((box, 2) for box in shapes)),
    "nearly black": lambda shapes: drawn((2, 1, 3), *((box, "white") for box in shapes), mode="RGB"),
    "noisy black": lambda shapes: noisy(drawn(0, *((box, 255) for box in shapes))),
    "red on cream": lambda shapes: drawn((250, 245, 230), *((box, "red") for box in shapes), mode="RGB"),
    "black on a layer": lambda shapes: drawn(CLEAR, *((box, "black") for box in shapes), mode="RGBA"),
    "a pale overlay": lambda shapes: drawn(CLEAR, *((box, (0, 255, 0, 90)) for box in shapes), mode="RGBA"),
    "white on black on a layer": lambda shapes: drawn(
        CLEAR, ((0, 0, SIDE, SIDE), "black"), *((box, "white") for box in shapes), mode="RGBA"
    ),
    "16 bits": lambda shapes: drawn(0, *((box, 65535) for box in shapes), mode="I;16"),
    "once a fine JPEG": lambda shapes: compressed(drawn(0, *((box, 255) for box in shapes)), 97),
    "once a coarse JPEG": lambda shapes: compressed(drawn(255, *((box, 0) for box in shapes)), 40),
    "blurred": lambda shapes: drawn(0, *((box, 255) for box in shapes)).filter(ImageFilter.GaussianBlur(3)),
}


@pytest.mark.parametrize("form", ONE_CLASS)
def test_one_class_is_what_was_drawn_and_an_empty_mask_is_empty(prepare, form):
    outlines = [(DISC,), (DISC, SPOT), ()]
    prepared = prepare([ONE_CLASS[form](shapes) for shapes in outlines])
    for number, shapes in enumerate(outlines):
        masks = stored(prepared, f"eye{number}.jpg")
        joined = np.asarray(Image.open(io.BytesIO(prepared.stored(f"eye{number}.jpg", "mask")))) > 127
        assert list(masks) == ["mask"]
        assert dice(masks["mask"], area(*shapes)) > 0.97
        np.testing.assert_array_equal(joined, masks["mask"])


def test_a_set_may_mix_the_usual_ways_to_mark(prepare):
    forms = ["0 and 1", "black on white", "noisy black", "black on a layer", "16 bits", "once a fine JPEG", "blurred"]
    prepared = prepare([ONE_CLASS[form]([DISC]) for form in forms])
    for number, form in enumerate(forms):
        masks = stored(prepared, f"eye{number}.jpg")
        assert list(masks) == ["mask"]
        assert dice(masks["mask"], area(DISC)) > 0.97, form


SPOILT = {
    "crisp": lambda mask: mask,
    "fine JPEG": lambda mask: compressed(mask, 95),
    "coarse JPEG": lambda mask: compressed(mask, 60),
    "resized": lambda mask: mask.resize((400, 400), Image.Resampling.BILINEAR).resize(mask.size, Image.Resampling.BOX),
}


@pytest.mark.parametrize("spoil", SPOILT)
@pytest.mark.parametrize(
    ("mode", "background", "rim", "cup"),
    [("L", 0, 128, 255), ("L", 255, 128, 0), ("L", 0, 255, 128), ("RGB", "black", "red", "lime")],
)
def test_two_classes_survive_compression_and_resizing(prepare, spoil, mode, background, rim, cup):
    masks = [
        drawn(background, (DISC, rim), (CUP, cup), (SPOT, cup), mode=mode),
        drawn(background, (DISC, rim), mode=mode),
    ]
    prepared = prepare([SPOILT[spoil](mask) for mask in masks])
    both, rim_alone = stored(prepared, "eye0.jpg"), stored(prepared, "eye1.jpg")
    rim_name, cup_name = sorted(both, key=lambda name: -both[name].sum())
    assert dice(both[rim_name], area(DISC, without=[CUP])) > 0.95
    assert dice(both[cup_name], area(CUP, SPOT)) > 0.93
    assert dice(rim_alone[rim_name], area(DISC)) > 0.97
    assert rim_alone[cup_name].sum() < 10
    assert all(name in prepared.mask_notes[0] for name in both)


@pytest.mark.parametrize("values", [(64, 128, 191, 255), (1, 2, 3, 4), (51, 102, 153, 204, 255)])
@pytest.mark.parametrize("step", [1, 4])
def test_a_map_of_votes_marks_what_half_of_the_graders_did(prepare, values, step):
    box = (20, 20, 140, 140)
    votes = drawn(0, *((inset(box, step * place), value) for place, value in enumerate(values)))
    (mask,) = stored(prepare([votes]), "eye0.jpg").values()
    np.testing.assert_array_equal(mask, area(inset(box, step * (len(values) - 3))))


def test_nested_structures_and_thin_lines_stay_classes(prepare):
    mask = drawn(0, (inset(DISC, -12), 1), (DISC, 2), (CUP, 3))
    ImageDraw.Draw(mask).line((120, 20, 140, 140), 4)
    masks = stored(prepare([mask]), "eye0.jpg")
    assert list(masks) == [f"mask {value}" for value in (1, 2, 3, 4)]
    np.testing.assert_array_equal(list(masks.values()), [np.asarray(mask) == value for value in (1, 2, 3, 4)])


def test_class_numbers_are_classes_though_no_mask_holds_two(prepare):
    prepared = prepare([drawn(0, (DISC, 1)), drawn(0, (SPOT, 2))])
    sums = [{name: mask.sum() for name, mask in stored(prepared, f"eye{n}.jpg").items()} for n in range(2)]
    assert sums == [{"mask 1": area(DISC).sum(), "mask 2": 0}, {"mask 1": 0, "mask 2": area(SPOT).sum()}]


def test_numbered_objects_are_one_class(prepare):
    boxes = [(left, top, left + 9, top + 9) for left in range(20, 140, 20) for top in range(20, 140, 20)]
    (mask,) = stored(prepare([drawn(0, *zip(boxes, range(1, 37), strict=True))]), "eye0.jpg").values()
    np.testing.assert_array_equal(mask, area(*boxes))


def test_thin_vessels_in_a_jpeg_are_found(prepare):
    vessels = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(vessels).line([(10, 20), (80, 90), (150, 40), (100, 150)], 255, 2)
    (mask,) = stored(prepare([vessels], "masks/eye{}.jpg"), "eye0.jpg").values()
    assert dice(mask, np.asarray(vessels) > 0) > 0.98


def test_thin_arteries_and_veins_in_a_jpeg_stay_apart(prepare):
    drawing = Image.new("RGB", (SIDE, SIDE))
    ImageDraw.Draw(drawing).line([(10, 20), (80, 70), (150, 40)], "red", 4)
    ImageDraw.Draw(drawing).line([(10, 140), (80, 90), (150, 120)], "blue", 4)
    veins, arteries = stored(prepare([drawing], "masks/eye{}.jpg"), "eye0.jpg").values()
    assert dice(arteries, np.asarray(drawing)[..., 0] > 0) > 0.9
    assert dice(veins, np.asarray(drawing)[..., 2] > 0) > 0.9


def test_a_mark_in_a_corner_is_no_background_and_a_mark_all_over_is_reported(prepare):
    corners = [(x - 40, y - 40, x + 40, y + 40) for x in (0, SIDE) for y in (0, SIDE)]
    usual = [drawn(0, (DISC, 255))] * 3
    prepared = prepare([drawn(3, *((box, 255) for box in corners)), drawn(255), *usual])
    np.testing.assert_array_equal(stored(prepared, "eye0.jpg")["mask"], area(*corners))
    assert "whole frame" in prepared.problems("bad-mask")["eye1.jpg"]


def test_a_doubtful_background_stops_until_it_is_given(prepare):
    masks = [drawn(255, ((0, 0, SIDE, SIDE), 0))]
    with pytest.raises(UserError, match=r"255 in their corners.*--mask-background"):
        prepare(masks)
    for background, expected in (("255", area((0, 0, SIDE, SIDE))), ("000000", ~area((0, 0, SIDE, SIDE)))):
        np.testing.assert_array_equal(stored(prepare(masks, background=background), "eye0.jpg")["mask"], expected)
    with pytest.raises(UserError, match="No mask of 'mask' has the value 90"):
        prepare(masks, background="90")


def test_classes_that_cannot_be_recovered_or_matched_are_refused(prepare):
    with pytest.raises(UserError, match="JPEG can't keep class numbers"):
        prepare([drawn(0, (DISC, 1), (CUP, 2))], "lossy/eye{}.jpg")
    with pytest.raises(UserError, match="can't be matched"):
        prepare([drawn(0, (DISC, 128), (CUP, 255)), drawn(255, (DISC, 128), (CUP, 0))])


AS_STORED = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
AS_STORED |= {7: "TRANSVERSE", 8: "ROTATE_270"}
OFF_CENTRE = (45, 28, 70, 53)


def save_turned(folder, eye, mask, orientation, suffix, drawn_on):
    """`eye` and `mask` are upright."""
    exif, as_stored = Image.Exif(), Image.Transpose[AS_STORED[orientation]]
    exif[0x0112] = orientation
    for name in ("photos", "masks"):
        (folder / name).mkdir(exist_ok=True)
    eye.transpose(as_stored).save(folder / f"photos/eye{orientation}{suffix}", exif=exif)
    saved = mask if drawn_on == "upright" else mask.transpose(as_stored)
    saved.save(folder / f"masks/eye{orientation}.png", exif=exif if drawn_on == "with a header" else b"")


@pytest.mark.parametrize("drawn_on", ["upright", "stored", "with a header"])
@pytest.mark.parametrize(("suffix", "width"), [(".jpg", SIDE), (".tif", SIDE), (".jpg", 200)])
def test_a_mask_lies_on_its_mark_in_every_orientation(tmp_path, drawn_on, suffix, width):
    mask = drawn(0, (OFF_CENTRE, 255), size=(width, SIDE))
    eye = Image.composite(Image.new("RGB", mask.size, "yellow"), EYE.resize(mask.size), mask)
    for orientation in AS_STORED:
        save_turned(tmp_path, eye, mask, orientation, suffix, drawn_on)
    prepared = Prepared(tmp_path / "photos", tmp_path / "out", masks=tmp_path / "masks")
    for orientation in AS_STORED:
        np.testing.assert_array_equal(stored(prepared, f"eye{orientation}{suffix}")["mask"], np.asarray(mask) > 0)


def test_an_orientation_that_nothing_shows_stops_until_it_is_given(tmp_path):
    plain = drawn("black", ((0, 0, SIDE, SIDE), (170, 80, 30)), mode="RGB")
    save_turned(tmp_path, plain, drawn(0, (OFF_CENTRE, 255)), 3, ".jpg", "stored")
    with pytest.raises(UserError, match=r"EXIF.*--masks-drawn-on"):
        Prepared(tmp_path / "photos", tmp_path / "out", masks=tmp_path / "masks")
    prepared = Prepared(tmp_path / "photos", tmp_path / "out", masks=tmp_path / "masks", drawn_on="stored")
    np.testing.assert_array_equal(stored(prepared, "eye3.jpg")["mask"], area(OFF_CENTRE))


@pytest.mark.parametrize(
    ("photograph", "masks"),
    [
        (
            "{split}/image/{n}.jpg",
            {"{split}/label/EX/{n}.tif": "hard exudates", "{split}/label/MA/{n}.tif": "microaneurysms"},
        ),
        ("{split}/images/{n}.png", {"{split}/masks/{n}.jpg": "mask"}),
        ("{split}/eye{n}.jpg", {"{split}/eye{n}_vessels.png": "vessels"}),
        ("{split}/{n}_fundus.jpg", {"{split}/{n}_drusen.png": "drusen"}),
        ("images{nnunet}/case_{n}_0000.png", {"labels{nnunet}/case_{n}.png": "mask"}),
    ],
)
def test_masks_are_taken_from_among_the_photographs(tmp_path, photograph, masks):
    places = [{"split": "train", "nnunet": "Tr", "n": n} for n in (1, 2)] + [{"split": "test", "nnunet": "Ts", "n": 1}]
    for place, box in zip(places, (CUP, DISC, SPOT), strict=True):
        for name, image in ({photograph: EYE} | dict.fromkeys(masks, drawn(0, (box, 255)))).items():
            (file := tmp_path / "source" / name.format(**place)).parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
    prepared = Prepared(tmp_path / "source", tmp_path / "out", masks=tmp_path / "source")
    assert {path: row["split"] for path, row in prepared.rows.items()} == {
        photograph.format(**place): place["split"] for place in places
    }
    assert "label" not in prepared.manifest.column_names
    found = stored(prepared, photograph.format(**places[-1]))
    assert set(found) == set(masks.values())
    assert all(dice(mask, area(SPOT)) > 0.98 for mask in found.values())
