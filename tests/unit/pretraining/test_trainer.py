import copy
import math
import pickle

import pytest
import torch

from retlab.config.loading import load_recipe
from retlab.io.storage import Location
from retlab.pretraining.checkpoints import list_checkpoints, restore_checkpoint, save_checkpoint
from retlab.pretraining.events import Progress
from retlab.pretraining.schedules import Phase, Schedule
from support.models import build_trainer, random_batch, share_of


def test_accumulation_gives_the_whole_batchs_reconstruction_gradient():
    whole, halves = (build_trainer({"loss.hmi_weight": 0, "loss.aux_weight": 0}) for _ in range(2))
    whole.compute_gradients(0, [random_batch()])
    halves.compute_gradients(0, [share_of(random_batch(), part, 2) for part in range(2)])
    torch.testing.assert_close(*([p.grad for p in trainer.model.parameters()] for trainer in (whole, halves)))


def test_the_encoder_waits_and_the_teacher_is_copied_then_averaged():
    trainer = build_trainer({"optimizer.freeze_encoder": 0.2, "loss.hmi_start": 0.5, "loss.teacher_momentum": 0.9})
    model = trainer.model
    history = [copy.deepcopy(model.encoder.state_dict())]
    for step in range(6):
        metrics = trainer.step(step, [random_batch(step)])
        history.append(copy.deepcopy(model.encoder.state_dict()))
        assert ("mi/hmi" in metrics) == (step == 5)
    assert [torch.equal(state["cls_token"], history[0]["cls_token"]) for state in history[:4]] == [1, 1, 1, 0]
    expected = {name: 0.9 * history[5][name] + 0.1 * history[6][name] for name in history[0]}
    torch.testing.assert_close(model.objectives["hmi"].teacher.state_dict(), expected, atol=1e-7, rtol=1e-6)
    last = copy.deepcopy(model.objectives["hmi"].teacher.state_dict())
    trainer.step(9, [random_batch()])  # the momentum has risen to 1
    torch.testing.assert_close(model.objectives["hmi"].teacher.state_dict(), last, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.objectives["hmi"].teacher.parameters())


def test_rates_fall_by_layer_and_only_matrices_decay():
    trainer = build_trainer({"optimizer": {"lr": 1e-4, "head_lr": 1e-3, "layer_decay": 0.5, "warmup": 0}})
    trainer.step(0, [random_batch()])
    groups = {name: group for group in trainer.optimizer.param_groups for name in group["param_names"]}
    expected = {
        "encoder.norm.weight": (1e-4, 0),
        "encoder.blocks.1.attn.qkv.weight": (1e-4, 1e-5),
        "encoder.blocks.0.attn.qkv.bias": (5e-5, 0),
        "encoder.pos_embed": (2.5e-5, 0),
        "objective_reconstruction.decoder.head.weight": (1e-3, 1e-5),
        "objective_reconstruction.decoder.mask_token": (1e-3, 0),
        "objective_hmi.hmi_critic.student.weight": (1e-3, 0),
    }
    for name, values in expected.items():
        assert (groups[name]["lr"], groups[name]["weight_decay"]) == pytest.approx(values)


def test_muon_takes_the_blocks_matrices_alone_at_a_multiple_of_their_rate():
    trainer = build_trainer({"optimizer": {"lr": 1e-4, "layer_decay": 0.5, "warmup": 0, "muon_factor": 3}})
    trainer.step(0, [random_batch()])
    groups = trainer.optimizer.param_groups
    rates = {name: group["lr"] for group in groups if group["muon"] for name in group["param_names"]}
    matrices, blocks = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"), {0: 1.5e-4, 1: 3e-4}
    expected = {f"encoder.blocks.{block}.{name}.weight": blocks[block] for block in blocks for name in matrices}
    assert rates == pytest.approx(expected)


def test_the_papers_schedules_pass_through_its_values():
    schedule = Schedule(load_recipe("paper"), 1000)
    assert [schedule.encoder_lr(step) for step in (0, 100, 999)] == pytest.approx([1e-6, 3e-4, 1e-5])
    assert [schedule.weight_decay(step) for step in (0, 999)] == pytest.approx([1e-5, 0.01])
    assert [schedule.phase(step).terms for step in (399, 400)] == [("reconstruction",), ("reconstruction", "hmi")]
    assert Schedule(load_recipe("small-vit"), 1).phase(0) == Phase(True, ("reconstruction", "hmi", "blocks"))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32(precision):
    exact, half = build_trainer(), build_trainer({"train.precision": precision})
    for step in range(3):
        expected, actual = (dict(trainer.step(step, [random_batch(step)])) for trainer in (exact, half))
        assert actual == pytest.approx(expected, abs=0.02)
        assert actual != expected


@pytest.mark.parametrize("muon_factor", [0, 3])
@pytest.mark.parametrize("stop", [1, 3, 5])
def test_a_restored_trainer_goes_on_bit_for_bit(tmp_path, stop, muon_factor):
    changes = {"optimizer.freeze_encoder": 0.3, "loss.hmi_start": 0.5, "optimizer.muon_factor": muon_factor}
    folder, original, restored = Location.of(tmp_path), build_trainer(changes, 6), build_trainer(changes, 6)
    for step in range(6):
        original.step(step, [random_batch(step)])
        if step < stop:
            save_checkpoint(folder, original, Progress(step + 1), keep=2)
    assert len(list_checkpoints(folder)) == min(stop, 2)
    for step in range(restore_checkpoint(folder, restored, pytest.fail).steps, 6):
        restored.step(step, [random_batch(step)])
    torch.testing.assert_close(restored.model.state_dict(), original.model.state_dict(), atol=0, rtol=0)


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("damage", ["cut short", "one bit", "pickle", "torch.save"])
def test_a_bad_checkpoint_is_passed_over_and_never_run(tmp_path, damage):
    folder, trainer, cautions = Location.of(tmp_path), build_trainer(), []
    for steps in (1, 2):
        save_checkpoint(folder, trainer, Progress(steps), keep=2)
    newest, payload = max(tmp_path.iterdir()), Payload(tmp_path / "ran")
    whole = newest.read_bytes()
    flipped = whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:]
    newest.write_bytes({"cut short": whole[:-1], "one bit": flipped}.get(damage, pickle.dumps(payload)))
    if damage == "torch.save":
        torch.save({"model": payload}, newest)
    assert restore_checkpoint(folder, trainer, cautions.append).steps == 1
    assert newest.name in cautions[0]
    assert ("pickle" in cautions[0].replace(str(newest), "")) == (damage in ("pickle", "torch.save"))
    assert not payload.file.exists()


@pytest.mark.parametrize("muon_factor", [0, 3])
def test_a_bad_step_changes_no_weight_teacher_or_moment(muon_factor):
    trainer, batch = build_trainer({"optimizer.muon_factor": muon_factor}), random_batch(1)
    trainer.step(0, [random_batch()])
    before = copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]))
    batch["auxiliary"][0, 0] = math.inf
    assert math.isnan(trainer.step(1, [batch])["loss/aux"])
    after = trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]
    torch.testing.assert_close(after, before, atol=0, rtol=0)
