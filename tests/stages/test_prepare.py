import csv
import io

import pyarrow.parquet as pq
import pytest
from PIL import Image

import retlab
from retlab.data.dataset import Dataset
from retlab.data.synthetic import synthetic_eye
from retlab.storage import Location

pytestmark = pytest.mark.usefixtures("cluster")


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


def test_an_interrupted_prepare_is_not_a_dataset_and_goes_on_from_its_shards(photographs, tmp_path):
    out = tmp_path / "dataset"
    retlab.prepare(photographs, out)
    whole = Dataset.open(Location.of(out))
    manifest, kept = whole.manifest, (out / "shards/00000.parquet").stat().st_mtime_ns
    whole.record.complete = False
    whole.record.write(whole.folder)
    (out / "shards/00001.parquet").unlink()
    with pytest.raises(retlab.UserError, match="unfinished"):
        Dataset.open(whole.folder)
    retlab.prepare(photographs, out)
    assert Dataset.open(whole.folder).manifest.equals(manifest)
    assert (out / "shards/00000.parquet").stat().st_mtime_ns == kept
