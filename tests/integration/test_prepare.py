import csv
import io
import os
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import retlab
from retlab.config.common import PrepareSettings
from retlab.data.dataset import Dataset
from retlab.data.selection import select_for_pretraining
from retlab.data.synthetic import synthetic_eye
from retlab.io.records import Record, read_record
from retlab.io.storage import Location
from retlab.workflows.datasets import open_data


def test_photographs_are_reduced_never_enlarged_and_bad_files_reported(tmp_path):
    source, out = tmp_path / "photos", tmp_path / "dataset"
    (source / "clinic").mkdir(parents=True)
    synthetic_eye(0).image.resize((2100, 1400)).save(source / "clinic/wide.JPG")
    synthetic_eye(1).image.resize((100, 200)).save(source / "small.png")
    (source / "cut.jpg").write_bytes((source / "clinic/wide.JPG").read_bytes()[:9000])
    (source / "text.png").write_text("not an image")

    assert retlab.prepare(source, out).photographs == 2
    manifest = pq.read_table(out / "manifest.parquet").to_pylist()
    stored = {row["id"]: Image.open(io.BytesIO(row["image"])).size for row in pq.read_table(out / "shards").to_pylist()}
    assert {row["path"]: stored[row["id"]] for row in manifest} == {
        "clinic/wide.JPG": (512, 341),
        "small.png": (100, 200),
    }
    problems = list(csv.DictReader((out / "problems.csv").open()))
    assert [(row["path"], row["problem"]) for row in problems] == [
        ("cut.jpg", "unreadable"),
        ("text.png", "unreadable"),
    ]
    with pytest.raises(retlab.UserError, match="long_side: 512 there, 256 now"):
        retlab.prepare(source, out, overrides={"long_side": 256})


def test_no_readable_file_is_an_error_that_leaves_nothing_behind(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/empty.jpg").touch()
    with pytest.raises(retlab.UserError, match=r"None of the 1 files.*empty\.jpg"):
        retlab.prepare(tmp_path / "photos", tmp_path / "dataset")
    assert not (tmp_path / "dataset").exists()


def test_the_source_is_never_written_to(photographs):
    with pytest.raises(retlab.UserError, match="never writes"):
        retlab.prepare(photographs, photographs / "dataset")


def test_an_interrupted_prepare_is_not_a_dataset_and_goes_on_from_its_shards(cluster, photographs, tmp_path):
    out = tmp_path / "dataset"
    retlab.prepare(photographs, out)
    whole = Dataset.open(Location.of(out))
    manifest, kept = whole.manifest, (out / "shards/00000.parquet").stat().st_mtime_ns
    quality = (out / "quality.csv").read_text()
    whole.record.complete = False
    whole.record.write(whole.folder)
    (out / "shards/00001.parquet").unlink()
    as_released = pq.read_table(out / "shards/00002.parquet").drop_columns("quality")
    pq.write_table(as_released, out / "shards/00002.parquet")
    with pytest.raises(retlab.UserError, match="unfinished"):
        Dataset.open(whole.folder)
    retlab.prepare(photographs, out)
    assert Dataset.open(whole.folder).manifest.equals(manifest)
    assert (out / "shards/00000.parquet").stat().st_mtime_ns == kept
    assert (out / "quality.csv").read_text() == quality


def test_a_data_frame_is_a_table_and_photographs_without_a_patient_are_counted(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(3):
        synthetic_eye(seed, 64).image.save(tmp_path / f"photos/{seed}.png")
    frame = pd.DataFrame({"patient": [7, 7, None], "finding": ["terve", "sairas", -1]}, ["0.png", "1.png", "2.png"])
    result = retlab.prepare(tmp_path / "photos", tmp_path / "out", labels=frame, missing=-1, positive="sairas")
    dataset = Dataset.open(Location(result.out))
    assert dataset.manifest["patient"].to_pylist() == ["7", "7", None]
    assert dataset.tasks["finding"].classes == ("terve", "sairas")
    assert result.without_patient == dataset.record.details["without_patient"] == result.problems["no-patient"] == 1
    with pytest.raises(retlab.UserError, match="path of a table or a pandas DataFrame, not a dict"):
        retlab.prepare(tmp_path / "photos", tmp_path / "other", labels={"0.png": 1})


def test_a_prepared_dataset_refuses_what_it_cannot_do(cluster, dataset, tmp_path, capfd):
    for asked in (PrepareSettings(crop_to_field=True), PrepareSettings(long_side=1024)):
        with pytest.raises(retlab.UserError, match="prepare the source again"):
            open_data(cluster, Location.of(dataset), asked)
    open_data(cluster, Location.of(dataset), PrepareSettings(crop_to_field=True), read_record(Location.of(dataset)))
    assert "prepare.crop_to_field=True can't change" in capfd.readouterr().err
    with pytest.raises(retlab.UserError, match="is a prepared dataset"):
        retlab.prepare(dataset, tmp_path / "again", positive="no lesions")


def problems_in(out, kind):
    return {
        row["path"]: row["detail"] for row in csv.DictReader((out / "problems.csv").open()) if row["problem"] == kind
    }


def linked(source, folder, is_wanted):
    """A real set's tables, and the photographs whose numbers are wanted."""
    for file in source.rglob("*.*"):
        if file.suffix == ".csv" or (file.is_file() and is_wanted(int(file.stem.removeprefix("IDRiD_")))):
            (link := folder / file.relative_to(source.parent)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return folder


def test_idrid_with_its_camera_size_copies(real_data, tmp_path):
    numbers = {64, 118, *(int(file.stem[-3:]) for file in (real_data / "camera-size").iterdir())}
    for name in ("idrid", "camera-size"):
        linked(real_data / name, tmp_path / "both", numbers.__contains__)
    result = retlab.prepare(tmp_path / "both", tmp_path / "out")
    assert (result.layout, result.splits["train"], result.splits["none"]) == ("idrid", len(numbers), 8)
    duplicates = problems_in(tmp_path / "out", "duplicate")
    resized = [path for path, detail in duplicates.items() if detail.endswith(f"camera-size/{path[-13:]}")]
    assert len(resized) == 8
    ((path, detail),) = problems_in(tmp_path / "out", "split-leak").items()
    assert path.endswith("Testing Set/IDRiD_064.jpg")
    assert "Training Set/IDRiD_118.jpg" in detail


@pytest.mark.exhaustive
def test_rfmid2_and_its_camera_shortcut(real_data, tmp_path):
    source = linked(real_data / "rfmid2", tmp_path / "part", lambda number: number % 6 == 0 or number in (799, 887))
    out = Path(retlab.prepare(source, tmp_path / "out").out)
    assert "799" in {Path(path).stem for path in problems_in(out, "split-leak")}
    assert "predict abnormal with AUROC 0.9" in (out / "report.html").read_text()


def test_users_text_stays_text_in_the_report_and_the_spreadsheet(tmp_path):
    source, out = tmp_path / "photos", tmp_path / "<i>dataset"
    source.mkdir()
    for name in ("<script>alert(1).png", "=1+1.png", os.fsdecode(b"caf\xe9.png")):
        synthetic_eye(0, 64).image.save(source / name)
    (tmp_path / "labels.csv").write_text("image,<b>x\n<script>alert(1),=1+1\n=1+1,<img src=x>\n@gone,a")
    retlab.prepare(source, out, labels=tmp_path / "labels.csv", positive="=1+1")
    assert pq.read_table(out / "manifest.parquet")["<b>x"].to_pylist() == ["=1+1", "<img src=x>", None]
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(markup in page for markup in ("<script", "<i>", "<b>x", "<img src=x", "://"))
    cells = [cell for row in csv.reader((out / "problems.csv").open()) for cell in row]
    assert {"'=1+1.png", "'@gone"} < set(cells)
    assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_pretraining_takes_one_of_each_copy_and_nothing_held_out(tmp_path):
    eyes = {"a/train/1": 1, "a/train/2": 2, "a/train/3": 3, "a/test/4": 3, "a/val/5": 5, "b/6": 1, "b/7": 5, "b/8": 8}
    for name, seed in eyes.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        synthetic_eye(seed).image.resize((200, 200) if name < "b" else (224, 224)).save(tmp_path / f"{name}.png")
    datasets = [Dataset.open(Location(retlab.prepare(tmp_path / n, tmp_path / f"out-{n}").out)) for n in "ab"]
    paths = {row["fingerprint"]: row["path"] for dataset in datasets for row in dataset.manifest.to_pylist()}
    chosen = select_for_pretraining(datasets).table["fingerprint"].to_pylist()
    assert [paths[digest] for digest in chosen] == ["train/2.png", "6.png", "8.png"]
    assert len(select_for_pretraining(datasets, use_held_out=True).corpus) == 5


def test_a_job_of_the_first_release_goes_on_with_its_own_reading_of_a_folder(
    cluster, photographs, monkeypatch, tmp_path
):
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path))
    source, settings = Location.of(photographs), PrepareSettings()
    first = open_data(cluster, source, settings)
    first.record.inputs["labels"], first.record.details["fingerprint"] = "read otherwise", "an older fingerprint"
    del first.record.details["without_patient"]
    first.record.write(first.folder)
    Path(first.folder.uri).rename(tmp_path / "cache/datasets/older")
    job = Record("run", 1, {"eval": ["an older fingerprint"]}, {})
    assert open_data(cluster, source, settings, job).folder.name == "older"
    assert open_data(cluster, source, settings).folder == first.folder
