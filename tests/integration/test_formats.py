"""What earlier releases stored still opens. tests/samples holds a set for each format, made from synthetic images."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load

import retlab
from retlab.config.loading import load_recipe
from retlab.data.dataset import Dataset
from retlab.data.shards import read_rows, shard_file
from retlab.io.records import read_record
from retlab.io.storage import Location
from retlab.search.journal import Journal
from support import PROJECT, digest, samples

MODEL = "evaluation/models/dataset.lesions.run.fold0"


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path):
    return shutil.copytree(PROJECT / "tests/samples" / request.param, tmp_path / "stored")


def test_each_finished_job_is_recognised_and_returned(stored):
    before = {path: digest(path) for path in stored.rglob("*") if path.is_file()}
    assert samples.pretrain(stored).images_seen == 32
    assert samples.evaluate(stored).leaderboard[0]["encoder"] == "run"
    assert samples.analyze(stored).tables["token_subsets"]
    search = samples.tune(stored)
    assert search.best_score == max(trial.score for trial in Journal(Location.of(stored / "search/journal")).trials)
    assert load_recipe(search.recipe).frequency.cutoff == search.best["frequency.cutoff"]
    assert {path: digest(path) for path in stored.rglob("*") if path.is_file()} == before


def test_the_dataset_and_the_encoder_give_the_stored_features_and_predictions(stored):
    earlier = pq.read_table(stored / "features.parquet")
    samples.embed(stored)
    now = pq.read_table(stored / "features.parquet")
    assert now.drop_columns("features") == earlier.drop_columns("features")
    np.testing.assert_allclose(*(table["features"].to_pylist() for table in (now, earlier)), atol=1e-4)

    retlab.predict(stored / MODEL, stored / "dataset", stored / "new.csv")
    chances = {
        row["path"]: float(row["lesions"]) for row in csv.DictReader((stored / "new.csv").read_text().splitlines())
    }
    paths = dict(zip(now["id"].to_pylist(), now["path"].to_pylist(), strict=True))
    tested = pq.read_table(stored / "evaluation/predictions.parquet").to_pylist()
    expected = [row["calibrated_probabilities"][-1] for row in tested]
    assert [chances[paths[row["id"]]] for row in tested] == pytest.approx(expected, abs=5e-3)

    masked = Dataset.open(Location.of(stored / "masked"))
    assert read_rows([(shard_file(masked.folder, 0), 0)], "mask")[0].startswith(b"\x89PNG")
    assert len(masked.signatures()) == 8


def test_a_half_finished_run_resumes_to_the_stored_weights(stored, cluster, capsys):
    run, last = Location.of(stored / "run"), "checkpoints/step-000000004.safetensors"
    halfway = load((run / "checkpoints/step-000000002.safetensors").read_bytes())
    final, metrics = load((run / last).read_bytes()), samples.pretrain(stored).last_metrics
    for lost in (last, "encoder", "summary.json"):
        (run / lost).remove()
    record = read_record(run)
    record.complete = False
    record.write(run)

    resumed = samples.pretrain(stored)
    assert "Resuming after step 2" in "".join(capsys.readouterr())
    assert resumed.last_metrics.keys() >= metrics.keys()
    assert resumed.last_metrics["loss/total"] == pytest.approx(metrics["loss/total"], abs=1e-3)
    assert load((run / last).read_bytes()).keys() == final.keys()
    ours = {f"model/encoder.{name}": one for name, one in retlab.load_encoder(run).model.state_dict().items()}
    error, travelled = (
        torch.cat([(one[key] - final[key]).flatten() for key in ours]).norm() for one in (ours, halfway)
    )
    assert error < 0.05 * travelled  # the first release, too, ends 1.4% of the way from this sample's weights


def test_a_run_that_the_first_release_left_after_two_steps_ends_as_it_would_have_there(stored, cluster):
    """half-finished/ was made by commit f53be84, from the stored dataset."""
    released = PROJECT / "tests/integration/half-finished"
    shutil.rmtree(stored / "run")
    shutil.copytree(released / "run", stored / "run")
    ours = retlab.load_encoder(samples.pretrain(stored).encoder).model.state_dict()
    torch.testing.assert_close(dict(ours), load((released / "expected.safetensors").read_bytes()), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("dataset/retlab.json", samples.embed),
        ("run/retlab.json", samples.pretrain),
        ("run/retlab.json", lambda folder: retlab.load_encoder(folder / "run")),
        ("evaluation/retlab.json", samples.evaluate),
        ("analysis/retlab.json", samples.analyze),
        ("search/retlab.json", samples.tune),
        (f"{MODEL}/model.json", lambda folder: retlab.predict(folder / MODEL, folder / "dataset", folder / "new.csv")),
        ("features.parquet", samples.embed),
    ],
)
def test_a_newer_format_asks_for_an_upgrade(stored, file, use):
    if file.endswith(".json"):
        (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | {"format_version": 99, "x": 1}))
    else:
        pq.write_table(
            pq.read_table(stored / file).replace_schema_metadata({"retlab.format_version": "99"}), stored / file
        )
    with pytest.raises(retlab.UserError, match=r"newer retlab \(\w+ format 99\)\. Upgrade"):
        use(stored)
