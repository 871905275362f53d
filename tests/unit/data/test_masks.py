import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from retlab.data.field_of_view import field_mask
from retlab.data.inventory import take_inventory
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.masks.pairing import pair_masks
from retlab.data.synthetic import synthetic_eye
from retlab.io.storage import Location
from support.datasets import Prepared, touch


def test_masks_pair_despite_suffixes_but_never_with_another_photograph():
    photographs = ["Image_01L.jpg", "21_training.tif", "im1.ppm", "12.jpg", "5_right.jpg", "test/7.png", "train/7.png"]
    masks = [
        "Image_01L_1stHO.png",
        "21_manual1.gif",
        "im1.ah.ppm",
        "im1.vk.ppm",
        "12_1_mask.png",
        "5_left.png",
        "train/7.png",
    ]
    paired, problems = pair_masks(photographs, masks)
    assert paired == {
        "Image_01L.jpg": ["Image_01L_1stHO.png"],
        "21_training.tif": ["21_manual1.gif"],
        "im1.ppm": ["im1.ah.ppm", "im1.vk.ppm"],
        "train/7.png": ["train/7.png"],
    }
    assert [problem.path for problem in problems if problem.problem == "unpaired-mask"] == [
        "12_1_mask.png",
        "5_left.png",
    ]


@pytest.mark.parametrize("crop_to_field", [False, True])
def test_a_thin_mask_stays_on_its_mark_through_rotation_crop_and_reduction(tmp_path, crop_to_field):
    pixels = np.array(ImageOps.expand(synthetic_eye(0).image.resize((900, 900)), (500, 150, 200, 150)))
    mask = np.zeros(pixels.shape[:2], np.uint8)
    mask[400:800, 801] = 1
    pixels[400:800, 797:806] = (0, 0, 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "source/masks").mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "source/eye.jpg", exif=exif)
    Image.fromarray(mask).save(tmp_path / "source/masks/eye_manual1.png")

    prepared = Prepared(
        tmp_path / "source", tmp_path / "out", masks=tmp_path / "source/masks", crop_to_field=crop_to_field
    )
    image, stored = (np.asarray(Image.open(io.BytesIO(prepared.stored("eye.jpg", c)))) for c in ("image", "mask"))
    assert list(prepared.rows) == ["eye.jpg"]
    assert image.shape[:2] == stored.shape == pytest.approx((512, 512) if crop_to_field else (512, 384), abs=6)
    assert (stored > 0).sum() > 120
    assert (image[stored > 0][:, 2] > 120).mean() > 0.97


def test_a_mask_of_another_shape_is_reported_and_the_photograph_kept(tmp_path):
    for folder, size in (("source", (64, 64)), ("masks", (64, 32))):
        (tmp_path / folder).mkdir()
        synthetic_eye(0).image.resize(size).save(tmp_path / folder / "eye.png")
    prepared = Prepared(tmp_path / "source", tmp_path / "out", masks=tmp_path / "masks")
    assert "64 x 32" in prepared.problems("bad-mask")["eye.png"]
    assert not prepared.rows["eye.png"]["has_mask"]


def vessels(number, form):
    drawn = Image.new("L", (384, 384))
    ImageDraw.Draw(drawn).line([(40, 60 + 9 * number), (200, 180), (330, 90), (250, 340)], 255, 7)
    return {
        "binary": drawn.convert("1"),
        "class numbers": drawn.point(lambda value: value // 100),
        "red": ImageOps.colorize(drawn, "black", "red"),
        "inverted": ImageOps.invert(drawn),
        "smoothed": drawn.resize((96, 96), Image.Resampling.LANCZOS),
    }[form]


@pytest.mark.parametrize(
    ("photograph", "mask", "form"),
    [
        ("eye{}.jpg", "eye{}_vess.png", "binary"),
        ("eye{}.jpg", "eye{}.png", "class numbers"),
        ("eye{}.png", "eye{}_OD.tif", "red"),
        ("eye{}.png", "seg-eye{}.bmp", "binary"),
        ("{}_training.tif", "{}_manual1.gif", "inverted"),
        ("images/{}.png", "annotations/{}.png", "smoothed"),
        ("images/{}.jpg", "gt/{} seg.jpg", "smoothed"),
    ],
)
def test_masks_named_for_photographs_are_left_out_and_make_no_class(tmp_path, photograph, mask, form):
    for number in range(3):
        for name, image in ((photograph, synthetic_eye(number, 96).image), (mask, vessels(number, form))):
            (file := tmp_path / "source" / name.format(number)).parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
    prepared = Prepared(tmp_path / "source", tmp_path / "out")
    assert list(prepared.rows) == [photograph.format(number) for number in range(3)]
    assert list(prepared.problems("mask")) == [mask.format(number) for number in range(3)]
    assert "label" not in prepared.manifest.column_names


def test_a_folder_of_only_empty_masks_is_left_out_too(tmp_path):
    for split, mask in (("train", vessels(0, "binary")), ("test", Image.new("L", (96, 96)))):
        for folder, image in (("images", synthetic_eye(0, 96).image), ("masks", mask)):
            (tmp_path / split / folder).mkdir(parents=True)
            image.save(tmp_path / split / folder / f"{split}1.png")
    labelling = take_inventory(Location.of(tmp_path), LabelOptions()).labelling
    assert (labelling.paths, labelling.tasks) == (["test/images/test1.png", "train/images/train1.png"], [])


def test_a_mask_of_any_other_name_is_reported_and_a_photograph_named_like_one_is_not(tmp_path):
    (source := tmp_path / "source").mkdir()
    eye = synthetic_eye(0, 96).image
    images = {"a.png": eye, "a_mask.png": eye, "a_dark.png": eye.convert("L").point(lambda value: value // 14)}
    for name, image in (images | {"drawing.png": vessels(0, "binary")}).items():
        image.save(source / name)
    prepared = Prepared(source, tmp_path / "out")
    assert (len(prepared.rows), list(prepared.problems("mask"))) == (4, ["drawing.png"])


@pytest.mark.parametrize(
    ("photograph", "masks"),
    [
        (
            "1. Original Images/a. Training Set/IDRiD_01.jpg",
            {
                "2. All Segmentation Groundtruths/a. Training Set/1. Microaneurysms/IDRiD_01_MA.tif": "microaneurysms",
                "2. All Segmentation Groundtruths/a. Training Set/5. Optic Disc/IDRiD_01_OD.tif": "optic disc",
            },
        ),
        (
            "training/images/21_training.tif",
            {"training/1st_manual/21_manual1.gif": "vessels", "training/mask/21_training_mask.gif": "field of view"},
        ),
        ("images/01_dr.JPG", {"manual1/01_dr.tif": "vessels", "mask/01_dr_mask.tif": "field of view"}),
        ("im0001.ppm", {"im0001.ah.ppm": "vessels", "im0001.vk.ppm": "vessels of the second observer"}),
        ("train/Original/1_A.png", {"train/Ground truth/1_A.png": "vessels"}),
    ],
)
def test_publishers_masks_are_found_and_named(tmp_path, photograph, masks):
    source = Location.of(touch(tmp_path, photograph, *masks))
    assert take_inventory(source, LabelOptions()).masks == {photograph: {source / k: v for k, v in masks.items()}}


def test_a_dark_patch_stays_in_the_field_of_view_and_burnt_in_text_stays_out():
    image = ImageOps.expand(synthetic_eye(0).image, 30)
    expected = np.asarray(image).max(2) > 20
    ImageDraw.Draw(image).ellipse((120, 120, 160, 160), "black")
    ImageDraw.Draw(image).text((2, 2), "OD 45", "white")
    assert (field_mask(image) != expected).mean() < 0.005
