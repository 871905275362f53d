"""The networks on fake CUDA tensors, and a training step on the `meta` device.

Neither holds values, so a tensor that is left on the CPU fails here, and so does code that waits for a value.
"""

import contextlib
import itertools
import sys

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from retlab.config.loading import load_recipe
from retlab.encoders.adapting import adapted
from retlab.encoders.joined import POOLED, TRAINED, VIEWS, WIDEST_READOUT, JoinedNetwork
from retlab.encoders.lesion_network import LesionNetwork
from retlab.evaluation.classifier import Classifier
from retlab.evaluation.mask_heads.networks import HEADS, WindowedEncoder, enhanced
from retlab.evaluation.probe import Head
from retlab.pretraining import critic, trainer
from retlab.pretraining.sample import sample_step
from retlab.pretraining.schedules import Schedule
from support.models import REGRESSIONS, TINY, tiny_vit

CPU, CUDA, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
DEFAULT_TERMS = {
    "loss.lesions_weight": 1,
    "loss.lesions_amount_factor": 0.1,
    "loss.start_views_weight": 1,
    "views.features": 8,
    "optimizer.muon_factor": 3,
}
LOSSES = {
    "the default's terms": DEFAULT_TERMS | {"loss.bound": "donsker-varadhan", "loss.hmi_second_image": True},
    "regressions": REGRESSIONS | {"loss.teachers.own.encoder": "start"},
    "views on the device": {"train.views_on_device": True},
}


@contextlib.contextmanager
def on_fake_gpu(*networks):
    """Moves what `.to()` would: the parameters and the buffers."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in dict.fromkeys(itertools.chain(*(network.modules() for network in networks))):
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: fake(tensor) for name, tensor in tensors.items() if tensor is not None})
        yield


def fake(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)


def images(size, count=2):
    return torch.empty(count, 3, size, size, device=CUDA)


def test_a_tensor_that_is_left_on_the_cpu_is_noticed():
    network = torch.nn.Conv2d(3, 3, 1)
    network.offset = torch.ones(3, 1, 1)
    with on_fake_gpu(network), pytest.raises(RuntimeError, match=r"(?i)device"):
        network(images(8)) + network.offset


@pytest.mark.parametrize("loss", LOSSES)
def test_pretraining_runs_on_a_gpu(loss):
    model, batch = sample_step(load_recipe("demo", TINY | LOSSES[loss]), CPU, count=4)
    with on_fake_gpu(model):
        metrics = model({name: fake(tensor) for name, tensor in batch.items()})
    assert {f"loss/{term}" for term in model.objectives} <= {"/".join(name.split("/")[:2]) for name in metrics}
    assert {value.device for value in metrics.values()} == {CUDA}


@pytest.mark.parametrize("parts", [POOLED, TRAINED], ids=["pooled", "textured"])
def test_joined_views_and_their_lesion_network_run_on_a_gpu(parts):
    trained = adapted(tiny_vit(32, patch_size=16), readout=WIDEST_READOUT)
    bases = {view: torch.zeros(len(trained.model.read), 32, 4) for view in VIEWS}
    views = JoinedNetwork(trained.model, trained.preprocessing, parts, LesionNetwork(3, 4), bases)
    width = sum(views.widths().values())
    views = views.changed(mixing={"centre": torch.zeros(width), "weight": torch.zeros(width, 5)}).eval()
    with on_fake_gpu(views):
        features, moments = views(images(448)), views.moments(images(448))
    assert (features.shape, features.device) == ((2, 5), CUDA)
    assert [moments[view].device for view in views.textured] == [CUDA] * len(views.textured)


def test_a_classifier_runs_on_a_gpu():
    head = Head(np.zeros(32), np.ones(32), np.zeros((32, 3)), np.zeros(3), 1)
    classifier = Classifier(tiny_vit(), head, projected=False)
    with on_fake_gpu(classifier):
        logits = classifier(images(48)) + classifier.unlearnt
    assert (logits.shape, logits.device) == ((2, 3), CUDA)


@pytest.mark.parametrize("kind", HEADS)
def test_a_segmentation_head_runs_on_a_gpu(kind):
    encoder = WindowedEncoder(tiny_vit())
    head = HEADS[kind](encoder.channels, 2, 4)
    with on_fake_gpu(encoder, head):
        canvas = images(128, count=1)
        logits = head(enhanced(canvas), encoder(canvas))
    assert (logits.shape, logits.device) == ((1, 2, 128, 128), CUDA)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_training_step_runs_on_a_device_that_holds_no_values(loss, monkeypatch):
    # torch has no autocast for `meta`, doesn't list it for its fused optimiser, and can't copy values from it.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    monkeypatch.setattr(trainer, "Metrics", lambda names, values, known: dict(zip(names, values, strict=True)))
    monkeypatch.setitem(critic.CHUNK_FLOATS, "meta", critic.CHUNK_FLOATS["cuda"])
    settings = load_recipe("demo", TINY | LOSSES[loss])
    model, batch = sample_step(settings, META, count=4)
    training = trainer.Trainer(model, Schedule(settings, 10), META)

    metrics = training.step(0, [batch])

    assert metrics["loss/total"].device == META
    states = [training.optimizer.state[model.get_parameter(name)] for name in model.trained]
    assert all(states)
    assert {tensor.device for state in states for tensor in state.values()} == {META}
