import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pydicom
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import retlab
from support.clinic import eye
from support.models import tiny_vit

FLOAT32 = {"features.precision": "float32"}


def test_the_neighbours_are_scikit_learns_without_the_same_patient(clinic, tmp_path):
    own, photos = Path(clinic).parent / "photos/SECRET2.png", tmp_path / "photos"
    photos.mkdir()
    Image.open(own).save(photos / "copy.jpg", quality=95)
    eye(7, 1).save(photos / "=<b>new.png")
    (photos / "broken.png").write_text("no image")
    result = retlab.similar(
        [own, photos], clinic, tiny_vit(), tmp_path / "out", overrides=FLOAT32 | {"neighbours": 119}
    )
    assert (result.photographs, result.unreadable) == (4, 1)
    found = {}
    for row in csv.DictReader((tmp_path / "out/similar.csv").read_text().splitlines()):
        found.setdefault(Path(row["photograph"]).name, []).append(row)
    assert [len(found[name]) for name in ("SECRET2.png", "copy.jpg", "=<b>new.png")] == [118, 118, 119]
    assert found["broken.png"][0]["problem"].startswith("unreadable")

    table = pq.read_table(
        retlab.embed(tiny_vit(), clinic, tmp_path / "features.parquet", overrides=FLOAT32).out
    ).to_pydict()
    features = np.array(table["features"]) - np.mean(table["features"], 0)
    alike = cosine_similarity(features)[table["path"].index("SECRET2.png")]
    own_patient = table["patient"][table["path"].index("SECRET2.png")]
    expected = [row for row in np.argsort(-alike) if table["patient"][row] != own_patient][:5]
    assert [(row["path"], row["finding"], float(row["similarity"])) for row in found["SECRET2.png"][:5]] == [
        (table["path"][row], table["finding"][row], pytest.approx(alike[row], abs=1e-3)) for row in expected
    ]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;new" in page
    assert "<i>" not in page
    for asked, message in ((own, "made differently"), (tmp_path / "absent.png", "no file or folder")):
        with pytest.raises(retlab.UserError, match=message):
            retlab.similar(asked, clinic, tiny_vit(), tmp_path / "out")


def save_dicom(file, image, patient):
    dicom = pydicom.Dataset()
    dicom.SOPClassUID, dicom.PatientID = pydicom.uid.OphthalmicPhotography8BitImageStorage, patient
    dicom.set_pixel_data(np.asarray(image), "RGB", 8)
    dicom.save_as(file, enforce_file_format=True)


def test_a_dicom_query_is_not_shown_its_patient_by_header_or_by_table(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    save_dicom(photos / "by_header.dcm", eye(1, 0), "MRN-007")
    eye(2, 0).save(photos / "by_table.png")
    save_dicom(photos / "other.dcm", eye(3, 1), "MRN-008")
    save_dicom(tmp_path / "query.dcm", eye(4, 1), "MRN-007")
    (tmp_path / "labels.csv").write_text("file,patient,grade\nby_header,study1,0\nby_table,mrn 7,0\nother,study2,1")
    dataset = retlab.prepare(photos, tmp_path / "dataset", labels=tmp_path / "labels.csv").out
    retlab.similar(tmp_path / "query.dcm", dataset, tiny_vit(), tmp_path / "out")
    rows = csv.DictReader((tmp_path / "out/similar.csv").read_text().splitlines())
    assert [row["path"] for row in rows] == ["other.dcm"]
