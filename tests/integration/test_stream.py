import subprocess
import sys

import numpy as np
import pytest
from ray import cloudpickle

import retlab
from retlab.cluster.object_store import Shared
from retlab.cluster.resources import WorkerPlan
from retlab.config.loading import load_recipe
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.read_plan import ReadPlan
from retlab.frequency.scores import top_tokens
from retlab.io.storage import Location
from retlab.pipeline.data import _without_torch, training_stream
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.stream import ViewStages
from support import PROJECT

CONTRAST = {"loss.custom.contrast.objective": f"{PROJECT}/docs/examples/my_objective.py:Contrast"}


@pytest.fixture(scope="module")
def stream(dataset):
    def columns(first_step=0, rank=0, workers=1, **changes):
        """Each column as [steps, rows, ...]."""
        settings = load_recipe("demo", {"train.batch_size": 16} | changes)
        corpus = Corpus.of([Dataset.open(Location.of(dataset))])
        shared = Shared((corpus, ReadPlan(corpus.row_groups(), settings.seed, 16)))
        plan = WorkerPlan(workers, False, 1, 2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("retlab.pipeline.data.SEGMENT_BYTES_PER_TASK", 10**6)  # ten steps to a segment
            stages = ViewStages(settings, 8), stream_stages(settings, 8)
            batches = list(training_stream(*stages, shared, range(first_step, 21), rank, plan))
        return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    return columns


def test_the_stream_follows_from_the_seed_alone(stream):
    whole, late_half = stream(), stream(first_step=5, rank=1, workers=2)
    assert np.sort(whole["photograph"].reshape(7, 48)).tolist() == [list(range(48))] * 7
    for name, values in whole.items():
        np.testing.assert_array_equal(late_half[name], values[5:, 8:])
    views_of_one = whole["image"][whole["photograph"] == 0]
    assert len({view.tobytes() for view in views_of_one}) == 7
    np.testing.assert_array_equal(
        whole["high_frequency"][3], top_tokens(retlab.token_scores(whole["image"][3], 8), 0.25)
    )


def test_objectives_stages_run_without_torch_or_their_files(tmp_path):
    stages = stream_stages(load_recipe("demo", CONTRAST), 8)
    rows = {"image": np.zeros((1, 64, 64, 3), np.uint8)}
    sent = cloudpickle.dumps(([_without_torch(*one) for one in stages.items()], rows))
    worker = (
        "import pickle, sys, retlab.pipeline.data; stages, rows = pickle.load(sys.stdin.buffer);"
        "print([list(stage(rows))[1] for stage in stages], 'torch' in sys.modules)"
    )
    said = subprocess.run([sys.executable, "-c", worker], input=sent, cwd=tmp_path, stdout=subprocess.PIPE).stdout
    assert said.decode().strip() == "['high_frequency', 'contrast'] False"


def test_plain_mae_is_not_scored_and_another_seed_gives_other_masks(stream):
    first, second = (stream(first_step=20, **{"loss.hmi_weight": 0, "seed": seed}) for seed in (0, 1))
    assert "high_frequency" not in first
    assert (first["shuffled"] != second["shuffled"]).mean() > 0.9
