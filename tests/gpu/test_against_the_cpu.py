"""The GPU's results against the CPU's, without Ray or a download. RETLAB_REHEARSE_GPUS=1 runs both sides on the CPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from retlab.cluster.devices import cuda_fault, describe_gpu, explained_memory, is_rehearsal, open_device
from retlab.config.loading import load_recipe
from retlab.data.synthetic import synthetic_eye
from retlab.encoders.precision import choose_dtype
from retlab.encoders.weights import read_tensors
from retlab.errors import RetlabError
from retlab.io.storage import Location
from retlab.pretraining.events import Started, Stepped
from retlab.pretraining.memory import GIB, RESERVED_GIB, weigh
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.run import TrainingRun
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.timing import seconds_per_step

STEPS, BATCH, CPU = 8, 16, torch.device("cpu")
SETTINGS = {"loss.blocks_weight": 1, "optimizer.lr": 1e-4, "train": {"batch_size": BATCH, "precision": "float32"}}
IMAGES = np.stack([np.asarray(synthetic_eye(seed, 64, lesions=seed % 4).image) for seed in range(BATCH)])
needs_cuda = pytest.mark.skipif(is_rehearsal(), reason="a rehearsal has no GPU memory")


@pytest.fixture(scope="module")
def gpu():
    if not is_rehearsal() and (fault := cuda_fault()):
        pytest.skip(f"there is no GPU: {fault}")
    return open_device("cpu" if is_rehearsal() else "cuda")


def run(folder, device, changes=(), stop_after=None):
    """The total loss of each step that it takes."""
    settings, folder, events = load_recipe("demo", SETTINGS | dict(changes)), Location.of(folder), []
    starting_encoder(settings).save(folder / "start")
    stages = stream_stages(settings, 8)

    def stream_from(first):
        for step in range(first, STEPS):
            numbers = np.arange(BATCH)
            rows = {"image": IMAGES, "photograph": numbers, "key": numbers, "epoch": 0 * numbers + step}
            yield stages.score(stages.augment(rows))

    def stop_asked():
        return stop_after is not None and sum(isinstance(event, Stepped) for event in events) >= stop_after

    training = TrainingRun(folder, Schedule(settings, STEPS), {}, None, device, events.append)
    training.train(stream_from(training.progress.steps), stop_asked)
    assert isinstance(events[0], Started)
    return [event.metrics["loss/total"] for event in events if isinstance(event, Stepped)]


@pytest.fixture(scope="module")
def on_cpu(gpu, tmp_path_factory):
    return run(tmp_path_factory.mktemp("cpu"), CPU)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-3),
        ({"train.precision": "auto"}, 3e-2),
        ({"train.precision": "float16"}, 3e-2),
        ({"train.views_on_device": True}, 3e-2),
        ({"train.compile": True}, 1e-3),
    ],
    ids=str,
)
def test_each_step_has_the_cpus_loss(gpu, on_cpu, tmp_path, changes, tolerance):
    assert run(tmp_path, gpu, changes) == pytest.approx(on_cpu, rel=tolerance)


def test_a_stopped_run_goes_on_with_the_cpus_losses_to_the_weights_of_an_undisturbed_one(gpu, on_cpu, tmp_path):
    first = run(tmp_path / "stopped", gpu, stop_after=2)
    assert 2 < len(first) < STEPS
    assert first + run(tmp_path / "stopped", gpu) == pytest.approx(on_cpu, rel=1e-3)
    run(tmp_path / "whole", gpu)
    weights = [read_tensors(Location.of(tmp_path / name / "encoder")) for name in ("stopped", "whole")]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)  # two of Adam's steps: a GPU's sums have no fixed order


def test_embedding_gives_the_cpus_features(gpu):
    encoder = starting_encoder(load_recipe("small", {"model.pretrained": False}))
    expected = encoder.embed(IMAGES)
    encoder.model.to(gpu)
    np.testing.assert_allclose(encoder.embed(IMAGES), expected, atol=1e-3)
    fast = encoder.embed_pixels(np.stack([synthetic_pixels(encoder, one) for one in IMAGES]), choose_dtype("auto", gpu))
    assert torch.cosine_similarity(torch.tensor(fast), torch.tensor(expected)).min() > 0.999


def synthetic_pixels(encoder, image):
    return encoder.preprocessing.pixels(Image.fromarray(image))


@needs_cuda
def test_the_estimate_of_memory_is_enough_and_not_twice_too_much(gpu):
    settings = load_recipe("base", {"model.pretrained": False})
    estimate = weigh(settings, torch.bfloat16, starting_encoder(settings), {}).of_pass(32) - RESERVED_GIB
    torch.cuda.reset_peak_memory_stats()
    seconds_per_step(settings, gpu, 32)
    assert estimate / 2 < torch.cuda.max_memory_allocated() / GIB < estimate


@needs_cuda
def test_running_out_of_memory_is_explained(gpu):
    with pytest.raises(RetlabError, match="ran out of memory"), explained_memory(""):
        torch.empty(int(2 * describe_gpu().memory_gib * GIB), dtype=torch.uint8, device=gpu)
