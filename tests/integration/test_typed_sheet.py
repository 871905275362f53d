"""A sheet with all of a clinic's habits gives the dataset and the results of its clean equivalent."""

import csv
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import cohen_kappa_score

import retlab
from retlab.data.dataset import Dataset
from retlab.data.synthetic import synthetic_eye
from retlab.evaluation.task_rules import graders_targets
from retlab.io.storage import Location
from support import typed_sheet
from support.models import tiny_vit
from support.typed_sheet import CLEAN_OPTIONS, RULE, SPELLINGS, TYPED_OPTIONS, Visit


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """20 patients, of whom every fourth came twice. It is prepared from the clean table, and from the typed one."""
    folder, random = tmp_path_factory.mktemp("typed"), np.random.default_rng(0)
    visits = []
    for patient in range(1, 21):
        for years in range(1 if patient % 4 else 2):
            day = date(2020 + years, 1, 1) + timedelta(int(random.integers(365)))
            diagnoses = {eye: random.choice(list(SPELLINGS)).item() for eye in ("right", "left")}
            visits.append(Visit(patient, day, 40 + patient + years, diagnoses))
    for seed, path in enumerate(visit.path(eye) for visit in visits for eye in visit.diagnoses):
        (folder / "photos" / path).parent.mkdir(parents=True, exist_ok=True)
        synthetic_eye(seed, 64).image.save(folder / "photos" / path)

    def prepared(name, labels, **options):
        return retlab.prepare(folder / "photos", folder / name / "clinic", labels=labels, **options)

    sheet = typed_sheet.write_typed(folder / "audit.xlsx", visits)
    first = prepared("first", sheet, **TYPED_OPTIONS)
    completed = typed_sheet.complete_map(first.values, folder / "map.csv")
    typed = prepared("typed", sheet, map=completed, **TYPED_OPTIONS)
    clean = prepared("clean", typed_sheet.write_clean(folder / "clean.csv", visits), **CLEAN_OPTIONS)
    return SimpleNamespace(folder=folder, visits=visits, prepared=prepared, first=first, typed=typed, clean=clean)


def opened(result):
    return Dataset.open(Location(result.out))


def test_the_typed_sheet_gives_the_clean_dataset_in_either_format(study):
    assert study.first.problems["spellings"] == 1
    assert study.typed.problems == study.clean.problems
    sheet = typed_sheet.write_typed(study.folder / "audit.csv", study.visits)
    completed = typed_sheet.complete_map(study.first.values, study.folder / "map.xlsx")
    clean = opened(study.clean)
    for typed in map(opened, (study.typed, study.prepared("semicolons", sheet, map=completed, **TYPED_OPTIONS))):
        assert typed.manifest.to_pydict() == clean.manifest.to_pydict()
        assert (typed.tasks, typed.contents) == (clean.tasks, clean.contents)
    days = {visit.path(eye): str(visit.day) for visit in study.visits for eye in visit.diagnoses}
    assert clean.visits == [days[path] for path in clean.manifest["path"].to_pylist()]
    assert clean.label_columns == ["eye", "diagnosis", "age"]


def test_the_typed_sheet_gives_the_clean_results(study, tmp_path):
    predictions = []
    encoder, settings = tiny_vit(), {"report.draws": 100}
    for name, dataset in {"typed": study.typed, "clean": study.clean}.items():
        retlab.evaluate(encoder, dataset.out, tmp_path / name, task=RULE, overrides=settings)
        predictions.append(pq.read_table(tmp_path / name / "predictions.parquet"))
    assert len(predictions[0]) == 2 * len(study.visits)
    assert predictions[0].equals(predictions[1])


def test_each_graders_labels_are_stored_and_their_agreement_reported(study):
    typed = opened(study.typed)
    assert len(graders_targets(typed, RULE)) == 3
    assert typed.fingerprint != opened(study.clean).fingerprint
    pairs = list(csv.DictReader(Path(study.typed.out, "agreement.csv").read_text().splitlines()))
    assert len(pairs) == 3
    for pair in pairs:
        labels = zip(
            *(typed.graders[pair[key]]["diagnosis"].to_pylist() for key in ("grader", "other_grader")), strict=True
        )
        first, second = zip(*filter(all, labels), strict=True)
        assert float(pair["kappa"]) == pytest.approx(cohen_kappa_score(first, second))
        assert 0.3 < float(pair["kappa"]) < 1
    assert "Agreement between graders" in Path(study.typed.out, "report.html").read_text()


def test_values_that_make_no_task_are_listed_beside_the_dataset_and_never_overwritten(study, tmp_path):
    paths = [visit.path("left") for visit in study.visits]
    table, values = tmp_path / "t.csv", tmp_path / "out-values.csv"
    table.write_text("\n".join(["image,dr", *map(",".join, zip(paths, ["0", "1", "2", "nil"], strict=False))]))
    for _ in range(2):
        with pytest.raises(retlab.UserError, match=r"'nil'.*out-values\.csv.*--map"):
            retlab.prepare(study.folder / "photos", tmp_path / "out", labels=table)
        values.write_text(values.read_text().replace("nil,nil", "nil,0"))
    result = retlab.prepare(study.folder / "photos", tmp_path / "out", labels=table, map=values)
    assert sorted(opened(result).manifest["dr"].drop_null().to_pylist()) == [0, 0, 1, 2]
