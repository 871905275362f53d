"""Tables and folders as they come from a download."""

import json
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from retlab.errors import UserError
from support.datasets import by_path, labelling_of, touch

RECORDS = [{"file_name": "a.jpg", "grade": 0, "patient": "007"}, {"grade": 2, "file_name": "b.jpg", "patient": None}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.json", json.dumps(RECORDS)),
        ("labels.json", "\ufeff" + json.dumps(RECORDS, indent=2)),
        ("metadata.jsonl", "\r\n".join(map(json.dumps, RECORDS)) + "\r\n\r\n"),
        ("export.txt", "\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_json_records_are_a_table(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    labelling = labelling_of(touch(tmp_path / "photos", "a.jpg", "b.jpg"), tmp_path / name)
    assert by_path(labelling, "grade") == {"a.jpg": 0, "b.jpg": 2}
    assert by_path(labelling, "patient") == {"a.jpg": "007", "b.jpg": None}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"images": [{"file_name": "a.jpg"}], "annotations": []}', 'not a table: it starts {"images"'),
        ('{"a.jpg": 0, "b.jpg": 2}', 'not a table: it starts {"a.jpg"'),
        ('[{"file": "a.jpg", "grade": 0},', "isn't valid JSON"),
    ],
)
def test_other_json_is_refused_as_json(tmp_path, text, cause):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        labelling_of(touch(tmp_path / "photos", "a.jpg", "b.jpg"), tmp_path / "labels.json")


@pytest.mark.parametrize(("folders", "below"), [(("train", "test"), ""), (("leeds", "york"), "images/")])
def test_a_table_speaks_of_its_own_folder_where_names_repeat(tmp_path, folders, below):
    first, second = folders
    touch(tmp_path, f"{first}/{below}1.jpg", f"{second}/{below}1.jpg", f"{second}/{below}2.jpg")
    (tmp_path / first / "metadata.csv").write_text("file_name,grade\n1.jpg,0\n2.jpg,4")  # its own 2.jpg is lost
    (tmp_path / second / "metadata.csv").write_text("file_name,grade\n1.jpg,1\n2.jpg,2")
    labelling = labelling_of(tmp_path, *(tmp_path / folder / "metadata.csv" for folder in folders))
    expected = {f"{first}/{below}1.jpg": 0, f"{second}/{below}1.jpg": 1, f"{second}/{below}2.jpg": 2}
    assert by_path(labelling, "grade") == expected
    assert [problem.problem for problem in labelling.problems] == ["no-image"]


def test_quotation_marks_around_a_name_do_no_harm(labelled):
    labelling = labelled("s_1.png s_2.png", "file,grade s_1',0 's_2.png',1")
    assert by_path(labelling, "grade") == {"s_1.png": 0, "s_2.png": 1}


@pytest.mark.parametrize("options", [{}, {"image_column": "file"}])
def test_a_table_that_names_no_photograph_is_quoted(labelled, options):
    with pytest.raises(UserError, match='"scan-1"') as refusal:
        labelled("s_1.png s_2.png", "file,grade scan-1,0 scan-2,1", **options)
    assert "s_1.png" in str(refusal.value)
    assert ("--image-column" in str(refusal.value)) == (not options)


@pytest.mark.parametrize("wrapper", ["download/", "archive/data/", "train/images/"])
def test_class_folders_are_found_inside_a_wrapper(tmp_path, wrapper):
    classes = {f"{wrapper}{name}/{number}.jpg": name for name in ("normal", "glaucoma") for number in range(3)}
    assert by_path(labelling_of(touch(tmp_path, *classes), layout="folders"), "label") == classes


def test_an_archive_is_reported_until_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "part.zip", "w") as archive:
        archive.writestr("more/b.jpg", "")
    with pytest.raises(UserError, match=r"part.zip is an archive with 1 photographs"):
        labelling_of(tmp_path)
    with pytest.raises(UserError, match="Unpack it first"):
        labelling_of(tmp_path / "part.zip")
    tarfile.open(tmp_path / "rest.tar.gz", "w:gz").close()
    assert [problem.path for problem in labelling_of(touch(tmp_path, "a.jpg")).problems] == ["part.zip", "rest.tar.gz"]
    assert [problem.path for problem in labelling_of(touch(tmp_path, "b.jpg")).problems] == ["rest.tar.gz"]


def test_parquet_shards_of_photographs_are_named(tmp_path):
    pq.write_table(pa.table({"image": [{"bytes": b"", "path": "a.jpg"}], "label": [0]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"image": ["a.jpg"], "label": [0]}), tmp_path / "labels.parquet")
    with pytest.raises(UserError, match=r"0.parquet is a Parquet shard with photographs in its column 'image'"):
        labelling_of(tmp_path)
    assert [problem.path for problem in labelling_of(touch(tmp_path, "b.jpg")).problems] == ["0.parquet"]
