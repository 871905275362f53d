import pytest

from retlab.cluster.shared_storage import is_network_mount
from retlab.config.loading import load_recipe
from retlab.errors import StorageError, UserError
from retlab.io import workspace
from retlab.io.records import claim, existing_record
from retlab.io.storage import Location
from support import free_port


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    file = Location.of(tmp_path / "deep/file")
    file.write_bytes(b"old")
    with pytest.raises(TypeError):
        file.write_bytes("not bytes")
    assert file.read_bytes() == b"old"
    assert [entry.path for entry in Location.of(tmp_path).files()] == ["deep/file"]


def test_listing_follows_links_to_new_folders_alone_and_says_what_became_of_each(tmp_path):
    for path in ("root/2024/a.jpg", "root/.store/b.jpg", "disk/camera/c.jpg", "disk/d.jpg", "other-study/e.jpg"):
        (Location.of(tmp_path) / path).write_bytes(b"photograph")
    followed = {"camera": "../hop", "stored": ".store"}
    refused = {"self": "self", "ping": "pong", "pong": "ping", "here": ".", "up": "..", "top": "/", "latest": "2024"}
    refused |= {"2024/out": "../up", "second": "../disk/camera", "camera/up": ".."}
    (tmp_path / "hop").symlink_to("disk/camera")
    for name, target in (followed | refused | {"broken.jpg": "gone", "f.jpg": "../disk/d.jpg", ".up": ".."}).items():
        (tmp_path / "root" / name).symlink_to(target)
    files, links = Location.of(tmp_path / "root").files_and_links()
    paths = [file.path for file in files]
    assert paths == [".store/b.jpg", "2024/a.jpg", "broken.jpg", "camera/c.jpg", "f.jpg", "stored/b.jpg"]
    fates = {path: fate.partition(":")[0] for path, fate in links.items()}
    assert fates == dict.fromkeys(followed, "followed") | dict.fromkeys(refused, "not followed")


@pytest.mark.parametrize(
    "uri", ["s3://key:secret@bucket/path", "s3://key:a/secret@bucket", "s3://bucket/path?secret", "gs://secret"]
)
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


def test_a_dead_store_is_named_and_not_taken_for_a_missing_or_damaged_file(monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "me", "AWS_SECRET_ACCESS_KEY": "hunter2"}
    for name, value in (keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("retlab.io.storage.S3_ATTEMPTS", 1)
    file = Location.of("s3://dead-store/photo.jpg")
    for use in (file.is_file, file.open, file.read_table, file.names, file.remove, lambda: file.write_bytes(b"x")):
        with pytest.raises(StorageError, match="the object store doesn't answer") as failure:
            use()
        assert "hunter2" not in str(failure.value)


def test_only_a_network_filesystem_counts_as_shared_with_nodes_to_come(tmp_path):
    table = tmp_path / "mounts"
    table.write_text("/dev/a / ext4 rw\nhost:/x /mnt/eye\\040data nfs4 rw\n/dev/b /mnt/eye\\040data/scratch xfs rw\n")
    paths = ("/home/me", "/mnt/eye data/runs", "/mnt/eye data/scratch/runs", "/mnt/eye data2")
    assert [is_network_mount(Location(path), table) for path in paths] == [False, True, False, False]


@pytest.mark.parametrize("uri", ["s3://key:secret@bucket/a", "s3://key:sec/ret@bucket", "https://host/a?token=secret"])
def test_a_setting_that_would_store_a_credential_is_refused(uri):
    with pytest.raises(UserError, match="can't hold credentials") as refusal:
        load_recipe("demo", {"loss.aux_encoder": f"ret-clip@{uri}"})
    assert "ret" not in str(refusal.value)
    assert load_recipe("demo", {"loss.aux_encoder": "ret-clip@s3://bucket/me@home/a.pt"})


def test_outputs_stay_out_of_the_copy_that_ray_deletes(tmp_path, monkeypatch):
    upload = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert workspace.output("runs/a") == Location.of(tmp_path / "retlab/runs/a")
