import csv
import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageOps
from sklearn.metrics import f1_score

import retlab
from retlab import tracking
from retlab.config.evaluation import SegmentSettings
from retlab.config.features import FeatureSettings
from retlab.data.annotations import Annotations, read_annotated
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.field_of_view import field_mask
from retlab.data.synthetic import synthetic_eye
from retlab.evaluation import mask_training
from retlab.evaluation.mask_heads.canvas import Canvas
from retlab.evaluation.mask_plan import settle_missing_masks
from retlab.io.storage import Location
from retlab.models.loading import load_model
from retlab.training.state import TrainingState
from retlab.workflows.tokens import token_maps_of
from support import PROJECT, digest
from support.models import tiny_vit

SETTINGS = {"segment": {"steps": 80, "tile": 32, "channels": 8, "lr": 0.02}, "report.draws": 200}
BRIEF = {"segment": {"steps": 6, "tile": 32, "channels": 2, "random_weights": False}, "report.draws": 100}
CLASSES = ["bright", "dark"]


def marked_eye(seed, size=96):
    eye = synthetic_eye(seed, size, 6)
    is_bright = np.asarray(eye.image)[..., 1] > 110
    masks = [Image.fromarray(eye.lesion_mask & side) for side in (is_bright, ~is_bright)]
    return [ImageOps.expand(part, (size // 4, 0)) for part in (eye.image, *masks)]


@pytest.fixture(scope="module")
def lesions(cluster, tmp_path_factory):
    """A class that a photograph lacks has no file."""
    folder = tmp_path_factory.mktemp("lesions")
    for seed in range(28):
        for image, kind in zip(marked_eye(seed), ["photos", *(f"masks/{name}" for name in CLASSES)], strict=True):
            (place := folder / kind / ("test" if seed < 14 else "train")).mkdir(parents=True, exist_ok=True)
            if image.getbbox():
                image.save(place / f"SECRET{seed}.png")
    return retlab.prepare(folder / "photos", folder / "lesions", masks=folder / "masks").out


@pytest.fixture(scope="module")
def out(lesions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segment") / "out"
    retlab.evaluate(tiny_vit(), lesions, folder, protocol="segment", overrides=SETTINGS)
    return folder


def rows_of(file, **wanted):
    return [row for row in csv.DictReader(Path(file).read_text().splitlines()) if wanted.items() <= row.items()]


def test_the_decoder_learns_and_its_saved_model_gives_the_reported_dice(out, lesions):
    rows = rows_of(out / "results.csv", metric="dice")
    assert {(row["task"], row["encoder"], row["protocol"]) for row in rows} == {
        (task, encoder, head)
        for task in (*CLASSES, "macro_average")
        for encoder in ("tiny", "tiny (random weights)")
        for head in ("segment", "segment-linear")
    }
    reported = {row["task"]: row for row in rows if (row["encoder"], row["protocol"]) == ("tiny", "segment")}
    assert float(reported["macro_average"]["ci_low"]) > 0.6

    model, dataset = (
        load_model(Location.of(out / "models/lesions.masks.tiny.segment.fold0")),
        Dataset.open(Location.of(lesions)),
    )
    truth, called = [], []
    for row in np.flatnonzero(np.array(dataset.manifest["split"]) == "test"):
        image, field, masks = read_annotated(Corpus.of([dataset]), row, CLASSES)
        truth.append(masks[:, field])
        called.append(model.masks(image, image.size)[1][:, field])
    for name, own, found in zip(CLASSES, np.hstack(truth), np.hstack(called), strict=True):
        assert float(reported[name]["value"]) == pytest.approx(f1_score(own, found), abs=0.01)


def test_the_page_has_overlays_and_mlflow_has_no_photograph(out, tmp_path):
    page = (out / "report.html").read_text()
    assert page.count("image/jpeg") == 9
    assert all(f"{title}: Dice" in page for title in ("Best", "Median", "Worst"))
    assert len(pq.read_table(out / "predictions.parquet")) == 14 * 8
    client, parent = tracking.Tracker("retlab").client, json.loads((out / "summary.json").read_text())["mlflow_run_id"]
    logged = Path(client.download_artifacts(parent, "report.html", tmp_path)).read_text()
    assert "image/jpeg" not in logged
    assert "SECRET" not in logged + page
    experiment = client.get_run(parent).info.experiment_id
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent}'")
    assert [{"dice", "auprc", "primary"} <= child.data.metrics.keys() for child in children] == [True] * 8


def test_a_card_gives_each_class_and_the_control_leaves_no_model(out):
    assert sorted(path.name for path in (out / "models").iterdir()) == [
        f"lesions.masks.tiny.{head}.fold0" for head in ("segment-linear", "segment")
    ]
    card = (out / "models/lesions.masks.tiny.segment.fold0/README.md").read_text()
    for row in rows_of(out / "results.csv", metric="dice", encoder="tiny", protocol="segment"):
        task = row["task"].replace("macro_average", "mean over tasks")
        assert f"| lesions, {task} | {float(row['value']):.3f}" in card


def test_an_interrupted_training_ends_with_the_same_weights(lesions, tmp_path, monkeypatch):
    def run(name):
        retlab.evaluate(tiny_vit(), lesions, tmp_path / name, task="dark", protocol="segment", overrides=BRIEF)
        return [digest(file) for file in sorted((tmp_path / name).glob("models/*/head.safetensors"))]

    def save_and_fail(*arguments):
        saves.append(save(*arguments))
        if len(saves) == 4:  # the linear head's three, and the decoder's first
            raise retlab.RetlabError("cut off")

    save, saves = TrainingState.save, []
    monkeypatch.setattr(mask_training, "STEPS_PER_EPOCH", 2)
    whole = run("whole")
    monkeypatch.setattr(TrainingState, "save", save_and_fail)
    with pytest.raises(retlab.RetlabError, match="cut off"):
        run("broken")
    assert run("broken") == whole
    assert (len(whole), len(saves)) == (2, 6)


@pytest.mark.exhaustive
def test_two_ray_train_workers_share_the_tiles_and_the_scoring(lesions, tmp_path):
    result = retlab.evaluate(
        tiny_vit(),
        lesions,
        tmp_path / "out",
        protocol="segment",
        overrides=SETTINGS | {"segment.workers": 2, "segment.random_weights": False},
    )
    assert result.leaderboard[-2]["value"] > 0.6
    assert {row["photographs"] for row in rows_of(tmp_path / "out/results.csv", task="dark")} == {"14"}


def test_values_in_one_mask_are_classes_and_an_older_dataset_has_one(cluster, tmp_path):
    for name in ("photos", "masks"):
        (tmp_path / name).mkdir()
    image, bright, dark = marked_eye(1)
    image.save(tmp_path / "photos/eye.png")
    Image.fromarray(np.uint8(bright) + 2 * np.uint8(dark)).save(tmp_path / "masks/eye.png")
    dataset = Dataset.open(
        Location.of(retlab.prepare(tmp_path / "photos", tmp_path / "out", masks=tmp_path / "masks").out)
    )
    assert list(Annotations.of(dataset).present) == ["mask 1", "mask 2"]
    np.testing.assert_array_equal(read_annotated(Corpus.of([dataset]), 0, ["mask 2", "mask 1"])[2], [dark, bright])
    older = Dataset.open(Location.of(PROJECT / "tests/samples/format-1/masked"))
    assert list(Annotations.of(older).present) == ["mask"]
    assert read_annotated(Corpus.of([older]), 0, ["mask"])[2].any()


@pytest.mark.parametrize(
    ("name", "saves_empty_masks", "asked", "expected"),
    [
        ("cup", False, "auto", [1, 1, np.nan, np.nan]),
        ("fovea", False, "empty", [1, 1, np.nan, np.nan]),
        ("drusen", False, "auto", [1, 1, 0, 0]),
        ("drusen", True, "auto", [1, 1, 0, np.nan]),
        ("drusen", False, "unknown", [1, 1, np.nan, np.nan]),
        ("region", False, "empty", [1, 1, 0, 0]),
        ("region", False, "auto", None),
    ],
)
def test_a_missing_mask_is_negative_only_for_a_lesion(tmp_path, name, saves_empty_masks, asked, expected):
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
    for seed in range(4):
        image, bright, dark = marked_eye(seed)
        marks = ImageChops.logical_or(bright, dark)
        image.save(tmp_path / f"photos/eye{seed}.png")
        marks.save(tmp_path / f"masks/eye{seed}_disc.png")
        if seed < 2 + saves_empty_masks:
            (marks if seed < 2 else Image.new("1", image.size)).save(tmp_path / f"masks/eye{seed}_{name}.png")
    prepared = retlab.prepare(tmp_path / "photos", tmp_path / "out", masks=tmp_path / "masks")
    annotations = Annotations.of(Dataset.open(Location.of(prepared.out)))
    arguments = (annotations, [name], "clinic", "plain", SegmentSettings(missing_masks=asked))
    if expected is None:
        with pytest.raises(retlab.UserError, match=r"2 of 4 .* no mask of region.*missing_masks=empty"):
            settle_missing_masks(*arguments)
    else:
        np.testing.assert_array_equal(settle_missing_masks(*arguments)[0].present[name], expected)


def test_cached_tokens_follow_the_mask_of_the_field(cluster, tmp_path):
    image, bright, _ = marked_eye(1)
    (tmp_path / "photos").mkdir()
    image.save(tmp_path / "photos/eye.png")

    def tokens(name, field_box):
        (masks := tmp_path / f"{name}-masks").mkdir()
        bright.save(masks / "eye_vessels.png")
        ImageDraw.Draw(field := Image.new("L", image.size)).ellipse(field_box, 255)
        field.save(masks / "eye_fov.png")
        dataset = Dataset.open(Location.of(retlab.prepare(tmp_path / "photos", tmp_path / name, masks=masks).out))
        arguments = (Corpus.of([dataset]), np.array([0]), FeatureSettings(), Canvas(96, 96))
        return token_maps_of(cluster, tiny_vit(), *arguments).read(0)

    wide, narrow = tokens("wide", (24, 0, 120, 96)), tokens("narrow", (48, 24, 96, 72))
    assert not np.allclose(wide, narrow, atol=0.01)
    np.testing.assert_array_equal(tokens("again", (24, 0, 120, 96)), wide)


def test_what_cannot_be_segmented_is_refused_before_any_work(lesions, clinic, tmp_path):
    for data, options, message in (
        (clinic, {}, "has no masks.*Its labels suit probe"),
        (lesions, {"task": "vessels"}, "no 'vessels'.*bright, dark"),
        (lesions, {"protocol": "knn"}, "Its masks suit --protocol segment"),
        (lesions, {"protocol": ["probe", "segment"]}, "scored apart"),
        (lesions, {"overrides": {"shift.kinds": "blur"}}, "shift.kinds is for"),
    ):
        with pytest.raises(retlab.UserError, match=message):
            retlab.evaluate(tiny_vit(), data, tmp_path / "out", **{"protocol": "segment"} | options)
    assert not (tmp_path / "out").exists()


def test_predict_writes_masks_at_the_photographs_own_size(out, tmp_path):
    model, (image, bright, _) = out / "models/lesions.masks.tiny.segment.fold0", marked_eye(99, 1000)
    (photos := tmp_path / "photos").mkdir()
    image.save(photos / "large.jpg", quality=95)
    (photos / "broken.png").write_text("no image")
    assert retlab.predict(model, photos, tmp_path / "areas.csv", heatmaps=True).unreadable == 1
    (row,) = rows_of(tmp_path / "areas.csv", problem="")
    mask = np.array(Image.open(tmp_path / "areas-masks" / row["bright mask"])) > 0
    assert mask.shape == (1000, 1500)
    assert f1_score(np.ravel(bright), mask.ravel()) > 0.7
    assert (int(row["bright area"]), int(row["bright count"])) == (
        mask.sum(),
        cv2.connectedComponents(np.uint8(mask))[0] - 1,
    )
    assert (tmp_path / "areas-masks" / row["overlay"]).is_file()
    with pytest.raises(retlab.UserError, match="holds something else"):
        retlab.predict(model, photos / "broken.png", tmp_path / "areas.csv")
    with pytest.raises(retlab.UserError, match="gives masks, not labels"):
        retlab.validate(model, photos, tmp_path / "validation")


def test_onnx_runtime_gives_the_segmenters_probabilities(out, tmp_path):
    folder, image = out / "models/lesions.masks.tiny.segment.fold0", marked_eye(99)[0]
    with pytest.raises(retlab.UserError, match="--format onnx"):
        retlab.export(folder, "timm", tmp_path / "timm")
    exported, model = retlab.export(folder, "onnx", tmp_path / "masks.onnx"), load_model(Location.of(folder))
    canvas = model.manifest.canvas.place(field_mask(image)).photograph(image)
    assert json.loads(Path(exported.preprocessing).read_text())["input_shape"] == list(canvas.shape)
    (found,) = onnxruntime.InferenceSession(exported.out).run(None, {"images": canvas.numpy()})
    np.testing.assert_allclose(found, model.network(canvas).sigmoid().detach(), atol=1e-4)
