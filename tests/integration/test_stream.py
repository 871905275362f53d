import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from ray import cloudpickle

import retlab
from retlab.cluster.object_store import Shared
from retlab.cluster.plugins import with_own_code
from retlab.cluster.resources import WorkerPlan
from retlab.config.loading import load_recipe
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.read_plan import ReadPlan
from retlab.frequency.scores import top_tokens
from retlab.io.storage import Location
from retlab.pipeline.data import training_dataset, training_stream
from retlab.pretraining.objectives.catalogue import stream_stages
from support import PROJECT

CONTRAST = {"loss.custom.contrast.objective": f"{PROJECT}/docs/examples/my_objective.py:Contrast"}


@pytest.fixture(scope="module")
def stream(dataset):
    def columns(first_step=0, rank=0, workers=1, **changes):
        """Each column as [steps, rows, ...]."""
        settings = load_recipe("demo", {"train.batch_size": 16} | changes)
        corpus = Corpus.of([Dataset.open(Location.of(dataset))])
        plan, resources = ReadPlan(corpus.row_groups(), settings.seed, 16), WorkerPlan(workers, False, 1, 2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("retlab.pipeline.data.SEGMENT_BYTES_PER_TASK", 10**6)  # ten steps to a segment
            stages = stream_stages(settings, 8)
            batches = list(training_stream(stages, Shared(corpus), plan, range(first_step, 21), rank, resources))
        return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    return columns


def test_the_stream_follows_from_the_seed_alone(stream):
    whole, late_half = stream(), stream(first_step=5, rank=1, workers=2)
    assert np.sort(whole["photograph"].reshape(7, 48)).tolist() == [list(range(48))] * 7
    for name, values in whole.items():
        np.testing.assert_array_equal(late_half[name], values[5:, 8:])
    images_of_one = whole["image"][whole["photograph"] == 0]
    assert len({image.tobytes() for image in images_of_one}) == 7
    np.testing.assert_array_equal(
        whole["high_frequency"][3], top_tokens(retlab.token_scores(whole["image"][3], 8), 0.25)
    )


def test_ray_names_the_stages_read_augment_and_score(dataset):
    corpus, stages = Corpus.of([Dataset.open(Location.of(dataset))]), stream_stages(load_recipe("demo"), 8)
    wanted = pa.table({"epoch": [0, 0], "photograph": [3, 1]})
    stages = with_own_code(stages, "retlab.pretraining.objectives")
    rows = training_dataset(wanted, Shared(corpus), stages, tasks=1).materialize()
    assert "MapBatches(read)->MapBatches(augment)->MapBatches(score)" in rows.stats()
    assert [row["photograph"] for row in rows.take_all()] == [3, 1]


def test_objectives_stages_run_without_torch_or_their_files(tmp_path):
    stages = stream_stages(load_recipe("demo", CONTRAST), 8)
    rows = {"image": np.zeros((1, 64, 64, 3), np.uint8)}
    sent = cloudpickle.dumps((with_own_code(stages, "retlab.pretraining.objectives"), rows))
    worker = (
        "import pickle, sys, retlab.pipeline.data; stages, rows = pickle.load(sys.stdin.buffer);"
        "print(list(stages.score(rows))[1:], 'torch' in sys.modules)"
    )
    said = subprocess.run([sys.executable, "-c", worker], input=sent, cwd=tmp_path, stdout=subprocess.PIPE).stdout
    assert said.decode().strip() == "['high_frequency', 'contrast'] False"


def test_plain_mae_is_not_scored_and_another_seed_gives_other_masks(stream):
    first, second = (stream(first_step=20, **{"loss.hmi_weight": 0, "seed": seed}) for seed in (0, 1))
    assert "high_frequency" not in first
    assert (first["shuffled"] != second["shuffled"]).mean() > 0.9
