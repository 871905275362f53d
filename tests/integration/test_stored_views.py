"""Joined views, `fit` models and a segmenter that commit ab6ba27 stored still give the answers that it gave."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import retlab
from support import PROJECT, view_samples


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT / "tests/samples/format-1-views", tmp_path / "stored"))
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path / "home"))  # so that no feature comes from the cache


def column(file, name):
    return {row["path"]: row[name] for row in csv.DictReader(Path(file).read_text().splitlines())}


def numbers(file, name):
    return {path: float(value) for path, value in column(file, name).items()}


@pytest.mark.parametrize("name", view_samples.ENCODERS)
def test_an_encoder_gives_the_stored_features(name):
    view_samples.embed(view_samples.ENCODERS[name], "now.parquet")
    now, stored = (pq.read_table(file).to_pydict() for file in ("now.parquet", f"answers/{name}.parquet"))
    assert now["path"] == stored["path"]
    np.testing.assert_allclose(now["features"], stored["features"], atol=5e-3)


@pytest.mark.parametrize("name", view_samples.MODELS)
def test_a_model_gives_the_stored_risks_and_calls(name):
    retlab.predict(view_samples.MODELS[name], "dataset", "now.csv")
    stored = f"answers/{name}.csv"
    assert numbers("now.csv", "lesions") == pytest.approx(numbers(stored, "lesions"), abs=2e-3)
    assert numbers("now.csv", "distance") == pytest.approx(numbers(stored, "distance"), abs=1e-2)
    assert column("now.csv", "prediction") == column(stored, "prediction")


def test_a_segmenter_gives_the_stored_masks():
    retlab.predict(view_samples.SEGMENTER, "masked", "now.csv")
    files = column("now.csv", "mask mask")
    for path, file in column("answers/segmenter.csv", "mask mask").items():
        now = np.asarray(Image.open(f"now-masks/{files[path]}"))
        stored = np.asarray(Image.open(f"answers/segmenter-masks/{file}"))
        assert stored.any()
        assert np.count_nonzero(now != stored) <= 1
