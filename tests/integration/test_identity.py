"""Changing any one input makes another job. Moving it doesn't."""

import copy
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import retlab
from retlab.io.storage import Location
from support.models import tiny_vit
from support.sources import Source, eye_of

STUDY = {"report.draws": 100, "report.errors": 0, "report.subgroups": []}
FIT = STUDY | {"choose.c_grid": [100], "choose.folds": 2, "tracking.model": False}


def another_label(source, row):
    row["ill"] = 1 - row["ill"]


def another_split(source, row):
    row["split"] = {"train": "test", "test": "train"}[row["split"]]


def another_patient(source, row):
    row["patient"] += "b"


def another_photograph(source, row):
    eye_of(500, 0).save(source.photos / row["image"])


def another_name(source, row):
    row["image"] = (source.photos / row["image"]).rename(source.photos / f"{row['image']}.png").name


def another_positive_class(source, row):
    return {"positive": "0"}


def a_mask(source, row):
    (masks := source.folder / "masks").mkdir()
    Image.fromarray(np.pad(np.full((12, 12), 255, np.uint8), 50)).save(masks / row["image"])
    return {"masks": masks}


def another_weight(encoder, random):
    parameters = list(encoder.model.parameters())
    parameters[random.integers(len(parameters))].data.view(-1)[0] += 1e-6


def a_hook(encoder, random):
    encoder.model.blocks[random.integers(3)].register_forward_hook(lambda module, inputs, tokens: 1.000001 * tokens)


def another_option(encoder, random):
    encoder.model.blocks[random.integers(3)].norm1.eps *= 1.01


def another_interpolation(encoder, random):
    encoder.preprocessing = retlab.Preprocessing(48, interpolation="bilinear")


def write_source(folder, first):
    return Source.write(folder, range(first, first + 20), tested=range(first, first + 6))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The inputs of four finished jobs, and a call for each that takes other inputs."""
    folder = tmp_path_factory.mktemp("identity")
    tiny_vit().save(Location.of(folder / "tiny"))
    data = write_source(folder / "clinic", 0).prepare()
    developed_on = write_source(folder / "other", 100).prepare()

    def fit(data=developed_on, encoder=folder / "tiny", **changes):
        return retlab.fit(data, out=folder / "study", encoder=encoder, overrides=FIT | changes)

    def evaluate(data=data, encoder=folder / "tiny", **changes):
        return retlab.evaluate(encoder, data, folder / "results", overrides={"report.draws": 100} | changes)

    def validate(data=data, model=folder / "study/model", **changes):
        return retlab.validate(model, data, folder / "validated", overrides=STUDY | changes)

    def embed(data=data, encoder=folder / "tiny", **changes):
        return retlab.embed(encoder, data, folder / "features.parquet", overrides=changes)

    calls = {call.__name__: call for call in (fit, evaluate, validate, embed)}
    return folder, calls, {name: call() for name, call in calls.items()}


def assert_is_another_job(call, **inputs):
    with pytest.raises(retlab.UserError, match=r"made differently|doesn't hold these features"):
        call(**inputs)


OF_ENCODERS = [another_weight, a_hook, another_option, another_interpolation]
OF_DATA = [
    another_label,
    another_split,
    another_patient,
    another_photograph,
    another_name,
    another_positive_class,
    a_mask,
]


@pytest.mark.parametrize(("seed", "change"), list(enumerate(OF_DATA)))
def test_any_change_to_a_dataset_makes_another_job(seed, change, finished, tmp_path):
    calls, random = finished[1], np.random.default_rng(seed)
    for name, first, commands in (("clinic", 0, ("evaluate", "validate", "embed")), ("other", 100, ("fit",))):
        source = write_source(tmp_path / name, first)
        options = change(source, source.rows[random.integers(len(source.rows))])
        data = source.prepare(**options or {})
        for command in commands:
            assert_is_another_job(calls[command], data=data)


@pytest.mark.parametrize(("seed", "change"), list(enumerate(OF_ENCODERS)))
def test_any_change_to_an_encoder_makes_another_job(seed, change, finished):
    folder, calls, _ = finished
    change(encoder := retlab.load_encoder(folder / "tiny"), np.random.default_rng(seed))
    for command in ("fit", "evaluate", "embed"):
        assert_is_another_job(calls[command], encoder=encoder)


@pytest.mark.parametrize("key", ["threshold", "temperature", "sensitivity"])
def test_any_change_to_a_model_makes_another_job(key, finished, tmp_path):
    folder, calls, _ = finished
    about = shutil.copytree(folder / "study/model", tmp_path / "model") / "model.json"
    stored = json.loads(about.read_text())
    about.write_text(json.dumps(stored | {key: 0.99 * stored[key] + 0.001}))
    assert_is_another_job(calls["validate"], model=about.parent)


def test_a_setting_makes_another_job_and_a_move_does_not(finished, tmp_path):
    folder, calls, results = finished
    for command in ("fit", "evaluate", "validate"):
        assert_is_another_job(calls[command], seed=1)
        assert_is_another_job(calls[command], separate_patient_ids=True)
    encoder, model = (shutil.copytree(folder / part, tmp_path / part) for part in ("tiny", "study/model"))
    data = write_source(tmp_path / "clinic", 0).prepare()
    assert calls["fit"](encoder=encoder) == results["fit"]
    assert calls["evaluate"](data=data, encoder=retlab.load_encoder(encoder)) == results["evaluate"]
    assert calls["validate"](data=data, model=model) == results["validate"]


class Channel(torch.nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick = pick

    def forward(self, images):
        return self.pick(images).mean(2)


def test_objects_that_differ_only_in_their_code_share_no_features(finished, tmp_path):
    picks = [
        lambda images: images[:, 0],
        lambda images: images[:, 2],
        lambda images: torch.from_numpy(images.numpy()[:, 1]),
        lambda images: images[:, 0] - images[:, 1],
        lambda images: images[:, 1] - images[:, 0],
        *(
            functools.partial(lambda shares, images: (images * shares).sum(1), torch.eye(3)[n, :, None, None] + 1)
            for n in (0, 1)
        ),
    ]
    source = finished[0] / "clinic"
    for number, pick in enumerate(picks):
        encoder = retlab.Encoder("mine", Channel(pick), retlab.Preprocessing(16))
        for same in (encoder, copy.deepcopy(encoder)):  # the second is accepted as the same work
            file = retlab.embed(
                same, source / "clinic", tmp_path / f"{number}.parquet", overrides={"features.precision": "float32"}
            ).out
        row = pq.read_table(file).to_pylist()[0]
        np.testing.assert_allclose(row["features"], encoder.embed(source / "photos" / row["path"])[0], atol=0.1)


def test_a_file_that_is_replaced_at_the_same_size_and_date_is_noticed(tmp_path):
    def save(number, patient):
        eye_of(patient, 0).save(file := tmp_path / f"photos/{number}.bmp")
        os.utime(file, (1e9, 1e9))

    def features(out):
        return pq.read_table(retlab.embed(tiny_vit(), tmp_path / "photos", tmp_path / out).out)["features"].to_pylist()

    Path(tmp_path / "photos").mkdir()
    save(0, 0)
    save(1, 1)
    before, _ = features("before.parquet"), retlab.prepare(tmp_path / "photos", tmp_path / "dataset")
    save(1, 1)
    retlab.prepare(tmp_path / "photos", tmp_path / "dataset")
    save(1, 2)
    with pytest.raises(retlab.UserError, match=r"1\.bmp changed"):
        retlab.prepare(tmp_path / "photos", tmp_path / "dataset")
    after = features("after.parquet")
    assert (after[0] == before[0], after[1] == before[1]) == (True, False)
