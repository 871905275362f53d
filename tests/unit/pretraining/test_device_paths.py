"""What a GPU needs of the step, checked on whichever devices are here."""

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from retlab.data.synthetic import synthetic_eye
from retlab.pretraining.batches import Batches
from retlab.pretraining.trainer import Trainer
from support.models import AUX_WIDTH, augmented_and_scored, build_trainer, random_batch

ON_DEVICE = {"train.views_on_device": True}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
HOST_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "unique", "linalg_inv")


def batch_for(trainer, count=8):
    settings = trainer.schedule.settings
    images = np.stack([synthetic_eye(seed, settings.model.image_size, lesions=3).image for seed in range(count)])
    numbers = np.arange(count)
    rows = {"image": images, "photograph": numbers, "epoch": 0 * numbers, "key": numbers}
    auxiliary = np.random.default_rng(0).normal(size=(count, AUX_WIDTH)).astype(np.float32)
    return Batches(settings, 8, {"auxiliary": auxiliary}, trainer.device).make(augmented_and_scored(rows, settings))


@pytest.mark.parametrize("device", DEVICES)
def test_views_made_on_the_device_give_the_same_step(device):
    usual, moved = (build_trainer({"model.image_size": 64} | changes) for changes in ({}, ON_DEVICE))
    moved = Trainer(moved.model, moved.schedule, torch.device(device))
    ours, theirs = batch_for(moved), batch_for(usual)
    assert (ours["image"].cpu().int() - theirs["image"]).abs().max() <= 3
    assert torch.equal(ours["visible"].cpu(), theirs["visible"])
    assert (
        np.mean([np.isin(a.cpu(), b) for a, b in zip(ours["high_frequency"], theirs["high_frequency"], strict=True)])
        > 0.9
    )
    assert moved.step(0, [ours])["loss/total"] == pytest.approx(usual.step(0, [theirs])["loss/total"], abs=0.03)


@pytest.mark.parametrize("changes", [{"loss.bound": "donsker-varadhan"}, {"train.precision": "bfloat16"}])
def test_no_operation_of_a_step_needs_a_value_on_the_host(changes):
    trainer, called = build_trainer(ON_DEVICE | changes), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            called.add(operation.__name__)
            return operation(*arguments, **options or {})

    with Recorder():
        trainer.step(0, [batch_for(trainer)])
    assert "_fused_adamw_.default" in called
    assert [name for name in called if name.startswith(HOST_WAITS)] == []


def test_gradients_are_exchanged_only_in_a_steps_last_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        trainer, exchanged = build_trainer(), []
        wrapped = trainer._wrapped[trainer.schedule.phase(0)] = DistributedDataParallel(trainer.model)
        wrapped.register_comm_hook(
            None, lambda _, bucket: exchanged.append(bucket.index()) or allreduce_hook(None, bucket)
        )
        trainer.step(0, [random_batch(number) for number in range(3)])
    finally:
        torch.distributed.destroy_process_group()
    assert exchanged == [0]
