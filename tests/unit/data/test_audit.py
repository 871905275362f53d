import shutil

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from retlab.data import copies
from retlab.data.field_of_view import find_field
from retlab.data.synthetic import synthetic_eye
from support.datasets import Prepared


def signatures(images):
    return copies.as_signatures([copies.signature(image, find_field(image).box) for image in images])


def test_altered_copies_are_found_across_blocks_and_different_eyes_are_not(monkeypatch):
    monkeypatch.setattr("retlab.data.copies.BLOCK_ROWS", 16)
    eyes = [synthetic_eye(seed, 160).image for seed in range(60)]
    altered = [
        eyes[0].resize((400, 400)),
        ImageEnhance.Brightness(eyes[1]).enhance(0.5),
        eyes[2].point(lambda value: 255 * (value / 255) ** 0.7),
        ImageOps.expand(eyes[3], (60, 10)),
    ]
    assert copies.copy_pairs(signatures(eyes + altered)) == {(0, 60), (1, 61), (2, 62), (3, 63)}
    assert copies.copy_pairs(signatures(altered), signatures(eyes)) == {(0, 0), (1, 1), (2, 2), (3, 3)}


def test_cataracts_that_show_only_the_same_cameras_dust_are_not_copies(real_data):
    eyes = [Image.open(path).convert("RGB") for path in sorted((real_data / "odir/images").glob("2[12]??_*"))]
    assert len(eyes) > 200
    assert copies.copy_pairs(signatures(eyes)) == set()


def test_copies_leaks_conflicts_gaps_and_blanks_are_reported(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for seed, name in enumerate("acdf"):
        synthetic_eye(seed).image.save(source / f"{name}.jpg")
    shutil.copy(source / "a.jpg", source / "b.jpg")
    Image.open(source / "d.jpg").resize((150, 150)).save(source / "e.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 9, (64, 64, 3), np.uint8)).save(source / "dark.png")
    Image.new("RGB", (64, 64), "white").save(source / "white.png")
    rows = (
        "a,1,train,0 b,2,test,1 c,1,val,0 d,3,train,1 e,3,train,1 f,,train, dark,5,test,0 white,6,test,0 gone,7,test,1"
    )
    (tmp_path / "labels.csv").write_text("\n".join(["image,patient,split,dr", *rows.split()]))

    prepared = Prepared(source, tmp_path / "out", tmp_path / "labels.csv")
    assert {(problem.problem, problem.path) for problem in prepared.audit.problems} == {
        ("duplicate", "b.jpg"),
        ("duplicate", "e.png"),
        ("split-leak", "b.jpg"),
        ("conflicting-labels", "b.jpg"),
        ("patient-leak", "c.jpg"),
        ("no-label", "f.jpg"),
        ("no-patient", "f.jpg"),
        ("no-image", "gone"),
        ("blank", "dark.png"),
        ("blank", "white.png"),
    }
    assert prepared.problems("duplicate")["b.jpg"] == "an exact copy of a.jpg"
    assert prepared.audit.class_counts["dr"]["1"] == {"train": 2, "test": 1}


def test_a_shortcut_is_found_where_shape_follows_the_label_and_only_there(tmp_path):
    (tmp_path / "source").mkdir()
    rows = ["image,by_camera,by_chance"]
    for seed, chance in enumerate(np.random.default_rng(0).integers(2, size=80)):
        ImageOps.expand(synthetic_eye(seed, 64).image, (10 * (seed % 2), 0)).save(tmp_path / f"source/eye{seed}.png")
        rows.append(f"eye{seed},{seed % 2},{chance}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    by_camera, by_chance, _ = Prepared(tmp_path / "source", tmp_path / "out", tmp_path / "labels.csv").audit.shortcuts
    assert (by_camera.auroc, by_camera.is_strong, by_chance.is_strong) == (1, True, False)
