"""What commit ab6ba27 stored is recognised, resumes, and gives the answers that it gave."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import retlab
from retlab.data.inventory import take_inventory
from retlab.data.labels.own_tables import LabelOptions
from retlab.io.records import read_record
from retlab.io.storage import Location
from support import PROJECT, digest, release_samples, view_samples
from support.figures import undrawn


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_samples(tmp_path, monkeypatch):
    for name in ("format-1-views", "ab6ba27"):
        shutil.copytree(PROJECT / "tests/samples" / name, tmp_path / "stored", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "stored")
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


def contents():
    return {file: digest(file) for file in Path().rglob("*") if file.is_file()}


def features(file):
    return np.array(pq.read_table(file)["features"].to_pylist())


@pytest.mark.parametrize("name", [name for name in release_samples.JOBS if name != "own-dataset"])
def test_a_finished_job_is_recognised_and_left_as_it_is(name):
    before = contents()
    assert name in str(release_samples.JOBS[name]())
    assert contents() == before


def test_a_finished_segmentation_is_recognised():
    result = retlab.evaluate(
        "textured-run/start", "masked", "segmentation", protocol="segment", overrides=view_samples.SEGMENT
    )
    assert result.answer == json.loads(Path("segmentation/summary.json").read_text())["answer"]


def test_a_dataset_is_recognised_by_its_own_command():
    """Its record knew the source by its path and its files' dates, which a copy doesn't keep."""
    folder = Location.of("own-dataset")
    record, inputs = read_record(folder), take_inventory(Location.of("photos"), LabelOptions()).inputs
    record.inputs |= {key: inputs[key] for key in ("source", "files")}
    record.write(folder)
    before = contents()
    release_samples.JOBS["own-dataset"]()
    assert contents() == before


def test_a_setting_that_the_release_lacked_or_whose_default_changed_still_makes_another_job():
    for change in ({"separate_patient_ids": True}, {"network.lr": 8e-3}):
        with pytest.raises(retlab.UserError, match="made differently"):
            retlab.lesions("dataset", "lesions", overrides=release_samples.NETWORK | change)


def test_a_run_that_had_no_out_is_found_under_the_name_that_it_got():
    recorded = json.loads(Path("views-run/retlab.json").read_text())["inputs"]["settings"]
    request = json.dumps([{"settings": recorded}, [str(Path("dataset").resolve())]], sort_keys=True)
    folder = Path(f"../home/runs/demo-views-{hashlib.sha256(request.encode()).hexdigest()[:6]}").resolve()
    shutil.copytree("views-run", folder.with_name("demo-views-000000"))  # as if of another source
    shutil.copytree("views-run", folder)
    assert retlab.pretrain("demo-views", "dataset", overrides=release_samples.RUN).out == str(folder)


def test_a_lesion_network_gives_the_stored_features():
    retlab.embed("lesions", "own-dataset", "now.parquet", overrides=release_samples.FLOAT32)
    np.testing.assert_allclose(features("now.parquet"), features("answers/lesions.parquet"), atol=1e-3)


@undrawn()
def test_a_half_finished_run_with_views_ends_with_the_stored_vit(capsys):
    run = Location.of("views-run")
    expected = retlab.load_encoder("views-run,readout=cls").model.state_dict()
    for lost in ("checkpoints/step-000000004.safetensors", "encoder", "summary.json"):
        (run / lost).remove()
    record = read_record(run)
    record.complete = False
    record.write(run)

    assert release_samples.JOBS["views-run"]().joined_views
    assert "Resuming after step 2" in capsys.readouterr().err
    ours = retlab.load_encoder("views-run,readout=cls").model.state_dict()
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    retlab.embed("views-run", "own-dataset", "now.parquet", overrides=release_samples.FLOAT32)
    assert features("now.parquet").shape == features("answers/views-run.parquet").shape
