"""Nobody who was trained on is scored, however the training is handed down."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import retlab
from retlab.data.dataset import Dataset
from retlab.data.provenance import (
    Provenance,
    describe_photographs,
    provenance_of_encoder,
    provenance_of_model,
    record_training,
)
from retlab.data.selection import select_for_pretraining, selection_of_run
from retlab.io.storage import Location
from support import PROJECT, view_samples
from support.models import tiny_vit
from support.sources import Source, manifest_of, patient_of, scored_in_study

DRAWS = {"report.draws": 100}
STUDY = DRAWS | {"report.errors": 0, "report.subgroups": []}
FIT = STUDY | {"choose.c_grid": [100], "choose.folds": 2, "tracking.model": False}
LESIONS = {"network": {"steps": 1, "width": 2, "image_size": 96}}
RUN = {"model.image_size": 32, "train": {"steps": 1, "batch_size": 2}, "loss.hmi_weight": 0}


def opened(dataset):
    return Dataset.open(Location.of(dataset))


def patients_in(dataset, marks):
    return {patient_of(row["path"]) for row, is_marked in zip(manifest_of(dataset), marks, strict=True) if is_marked}


def random_source(folder, random, count):
    patients = random.choice(90, count, replace=False).tolist()
    return Source.write(
        folder,
        patients,
        sides=[(0,), (1,), (0, 1)][random.integers(3)],
        tested=patients[: count // 2],
        size=int(random.choice([96, 112])),
        spelling=random.choice(["MRN-{:03d}", "mrn{}"]),
    ).prepare()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))])
def test_no_scored_patient_was_trained_on_anywhere_in_a_chain(seed, tmp_path):
    random = np.random.default_rng(seed)
    datasets = [
        random_source(tmp_path / name, random, count) for name, count in zip("abcd", (12, 12, 12, 44), strict=True)
    ]
    datasets.append(random_source(tmp_path / "e", random, 44))
    unlabelled, (own, external) = random.permutation(datasets[:3]), random.permutation(datasets[3:])
    paths = {row[key]: row["path"] for data in datasets for row in manifest_of(data) for key in ("id", "fingerprint")}

    def moved(result):
        """The run itself, or a copy of its encoder that has left it."""
        return shutil.copytree(f"{result.out}/encoder", f"{result.out}-copy") if random.integers(2) else result.out

    teacher = retlab.lesions(unlabelled[0], tmp_path / "teacher", overrides=LESIONS)
    start = retlab.pretrain("demo", unlabelled[1], tmp_path / "first", overrides=RUN)
    made_from = {
        "model.encoder": str(moved(start)),
        "model.pretrained": True,
        "loss.teachers.spots.encoder": str(moved(teacher)),
    }
    run = retlab.pretrain("demo", unlabelled[2], tmp_path / "second", overrides=RUN | made_from)
    encoder = retlab.export(run.out, "timm", tmp_path / "exported").out if random.integers(2) else moved(run)
    pretrained = {
        patient_of(paths[digest])
        for job in (teacher, start, run)
        for digest in pq.read_table(f"{job.out}/photographs.parquet")["fingerprint"].to_pylist()
    }

    results = Path(retlab.evaluate(encoder, own, tmp_path / "results", external=external, overrides=DRAWS).out)
    folds = pq.read_table(results / "folds.parquet").to_pylist()
    fitted = {patient_of(paths[row["id"]]) for row in folds if row["part"] != "test"}
    own_test = patients_in(own, [row["split"] == "test" for row in manifest_of(own)])
    unseen = {patient_of(row["path"]) for row in manifest_of(external)} - pretrained - fitted
    assert pretrained & own_test or pretrained & (unseen ^ {patient_of(row["path"]) for row in manifest_of(external)})

    def patients(scored):
        return set(map(patient_of, scored))

    predicted = pq.read_table(results / "predictions.parquet")["id"].to_pylist()
    assert patients(paths[name] for name in predicted) == (own_test - pretrained) | unseen

    study = retlab.fit(own, out=tmp_path / "study", encoder=encoder, external=external, overrides=FIT)
    assert patients(scored_in_study(study, "test split")) == own_test - pretrained
    assert patients(scored_in_study(study, "external")) == unseen

    model = shutil.copytree([study.model, min(results.glob("models/*"))][random.integers(2)], tmp_path / "published")
    assert (
        patients(scored_in_study(retlab.validate(model, external, tmp_path / "validated", overrides=STUDY))) == unseen
    )


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """Left eyes of 24 patients, of whom the first 8 are for testing."""
    source = Source.write(tmp_path_factory.mktemp("provenance") / "clinic", range(24), tested=range(8))
    return source, source.prepare()


@pytest.fixture(scope="module")
def right_eyes(tmp_path_factory):
    return Source.write(tmp_path_factory.mktemp("provenance") / "later", range(4, 12), [1], spelling="mrn {}").prepare()


def test_pretraining_leaves_out_the_evaluated_datasets_test_patients(clinic, right_eyes, tmp_path):
    source, dataset = clinic
    plain = retlab.prepare(source.photos, tmp_path / "plain", overrides={"long_side": 96}).out

    def chosen(data, **options):
        selection = select_for_pretraining([opened(data)], evaluated=[opened(dataset)], **options)
        return selection, patients_in(
            data, np.isin([row["fingerprint"] for row in manifest_of(data)], selection.table["fingerprint"])
        )

    selection, patients = chosen(plain)
    assert patients == set(range(8, 24))
    assert patients_in(right_eyes, selection.provenance.seen_in(opened(right_eyes))) == set(range(8, 12))
    assert chosen(right_eyes)[1] == set(range(8, 12))
    assert chosen(right_eyes, separate_patient_ids=True)[1] == set(range(4, 12))

    record_training(run := Location.of(tmp_path / "run"), selection.share(0.5, 0).table, Provenance())
    assert selection_of_run(run, [opened(plain)]).corpus.row.tolist() == selection.share(0.5, 0).corpus.row.tolist()


def test_a_published_record_gives_nobody_away_and_says_what_it_cannot_check(clinic, right_eyes, tmp_path, monkeypatch):
    described, later = describe_photographs(opened(clinic[1])), opened(right_eyes)
    job, published = Location.of(tmp_path / "job"), Location.of(tmp_path / "published")
    for folder in (job / "model", published):
        record_training(job, described, Provenance()).write(folder)
    shown = str((published / "provenance.parquet").read_table().to_pydict()).casefold()
    assert not any(secret in shown for secret in ("mrn", "eye-", "signature", *described["patient"][0].as_py()))
    assert Provenance.read(published).seen_in(later).all()
    assert not list(Provenance.read(published).unchecked([later]))

    monkeypatch.setenv("RETLAB_PSEUDONYM_KEY", "that of another institute")
    monkeypatch.setenv("RETLAB_HOME", str(tmp_path / "their-home"))
    assert Provenance.read(job / "model").seen_in(later).all()  # a colleague, who has the whole job
    assert Provenance.read(published).seen_in(opened(clinic[1])).all()
    assert not Provenance.read(published).seen_in(later).any()
    copies, patients = Provenance.read(published).unchecked([later])
    assert "copies of 24 photographs" in copies
    assert "another pseudonym key" in patients


def test_an_encoder_that_saw_everyone_is_refused_until_a_setting_settles_it(clinic, right_eyes, tmp_path):
    encoder = tiny_vit().inheriting(Provenance.of(describe_photographs(opened(clinic[1]))))
    with pytest.raises(retlab.UserError, match=r"all 8 photographs of clinic.*allow_pretraining_overlap=true\.$"):
        retlab.evaluate(encoder, clinic[1], tmp_path / "results")
    allowed = DRAWS | {"allow_pretraining_overlap": True}
    warnings = retlab.evaluate(
        encoder, clinic[1], tmp_path / "results", external=right_eyes, overrides=allowed
    ).warnings
    assert any("saw 8 of the 8 scored photographs of clinic" in warning for warning in warnings)
    assert any(w.startswith("4 photographs of later are left out") and "separate_patient_ids" in w for w in warnings)

    apart = STUDY | {"separate_patient_ids": True}
    model = min((tmp_path / "results/models").iterdir())
    assert len(scored_in_study(retlab.validate(model, right_eyes, tmp_path / "apart", overrides=apart))) == 8


@pytest.fixture
def released(tmp_path, monkeypatch):
    """What earlier releases stored, as the working folder."""
    shutil.copytree(PROJECT / "tests/samples/format-1", tmp_path / "stored/first")
    monkeypatch.chdir(
        shutil.copytree(PROJECT / "tests/samples/format-1-views", tmp_path / "stored", dirs_exist_ok=True)
    )
    return Location.of(tmp_path / "stored")


def test_the_folders_of_earlier_releases_still_tell_who_was_trained_on(released):
    def splits_seen(provenance, dataset):
        return set(np.array(dataset.manifest["split"].to_pylist())[provenance.seen_in(dataset)])

    dataset, first = opened("dataset"), opened("first/dataset")
    assert splits_seen(retlab.load_encoder("textured-run").provenance, dataset) == {"train"}
    assert splits_seen(retlab.load_encoder("textured-run/start").provenance, dataset) == set()
    assert splits_seen(provenance_of_model(released / "joined-fit/model"), dataset) == {"train", "val"}
    probe = released / "first/evaluation/models/dataset.lesions.run.fold0"
    assert splits_seen(provenance_of_model(probe, [first]), first) == {"train", "val"}
    assert provenance_of_model(probe, [dataset]).is_incomplete
    shutil.copytree("joined-fit/model", "copies/model")
    assert splits_seen(provenance_of_model(released / "copies/model"), dataset) == {"train", "val"}
    assert provenance_of_encoder(released / "copies/model/encoder", None).is_incomplete


def test_a_fit_of_an_earlier_release_is_found_finished_unless_its_positive_class_changed(released):
    def fits():
        yield retlab.fit("dataset", out="joined-fit", overrides=view_samples.FIT | view_samples.JOINED)
        yield retlab.fit(
            "dataset", out="textured-fit", encoder="textured-run", overrides=view_samples.FIT | {"choose.sizes": []}
        )

    for result in fits():
        assert result.answer == (Location.of(result.out) / "summary.json").read_json()["answer"]
        assert not Path(result.out, "report.html").exists()  # the samples have none, and nothing was done again
    record = opened("dataset").record
    for key in ("classes", "values"):
        record.details["tasks"][0][key].reverse()
    record.write(released / "dataset")
    with pytest.raises(retlab.UserError, match="positive class"):
        next(fits())
