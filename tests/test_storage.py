import pytest

from retlab import workspace
from retlab.errors import UserError
from retlab.records import claim, existing_record, read_record
from retlab.storage import Location


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location.of(tmp_path / "deep/file")
    file.write_bytes(b"old")
    with pytest.raises(TypeError):
        file.write_bytes("not bytes")
    assert file.read_bytes() == b"old"
    assert [entry.path for entry in Location.of(tmp_path).files()] == ["deep/file"]


def test_listing_follows_links_but_not_in_circles(tmp_path):
    Location.of(tmp_path / "elsewhere/a.jpg").write_bytes(b"a")
    (tmp_path / "root").mkdir()
    (tmp_path / "root/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/circle").symlink_to(tmp_path / "root")
    (tmp_path / "root/broken.jpg").symlink_to(tmp_path / "gone")
    assert [entry.path for entry in Location.of(tmp_path / "root").files()] == ["broken.jpg", "linked/a.jpg"]


@pytest.mark.parametrize("uri", ["s3://key:secret@bucket/path", "s3://bucket/path?secret", "gs://secret"])
def test_unusable_uris_are_refused_without_being_repeated(uri):
    with pytest.raises(UserError) as refusal:
        Location.of(uri)
    assert "secret" not in str(refusal.value)


def test_a_claimed_folder_takes_the_same_inputs_and_shows_a_difference(tmp_path):
    folder = Location.of(tmp_path / "run")
    first = claim(folder, "run", {"settings": {"train": {"steps": 5, "sizes": (1, 2)}}})
    assert claim(folder, "run", first.inputs).provenance == first.provenance
    with pytest.raises(UserError, match=r"train\.steps: 5 there, 6 now"):
        claim(folder, "run", {"settings": {"train": {"steps": 6, "sizes": (1, 2)}}})
    with pytest.raises(UserError, match="holds a retlab run"):
        claim(folder, "dataset", {})


def test_a_folder_of_other_files_is_never_taken(tmp_path):
    (tmp_path / "thesis.docx").write_text("mine")
    with pytest.raises(UserError, match="already holds files"):
        existing_record(Location.of(tmp_path), "run", {})


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "retlab.json").write_text('{"kind": "run", "format_version": 99, "new_field": 1}')
    with pytest.raises(UserError, match="newer retlab"):
        read_record(Location.of(tmp_path))


def test_outputs_stay_out_of_the_copy_that_ray_deletes(tmp_path, monkeypatch):
    upload = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert workspace.output("runs/a") == Location.of(tmp_path / "retlab/runs/a")
