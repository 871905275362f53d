"""The seam itself: users' objectives, and reconstruction as one term among others."""

import shutil
import sys

import numpy as np
import pytest
import torch
from torch import nn

from retlab import plugins
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.config.loading import load_recipe
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.pretraining.checkpoints import restore_checkpoint, save_checkpoint
from retlab.pretraining.events import Progress
from retlab.pretraining.lesion_training import untrained_network
from retlab.pretraining.objectives import Objective
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.preview import preview_of
from retlab.pretraining.sample import check_objectives, sample_step
from retlab.search.space import load_space
from support import PROJECT
from support.models import TINY, build_trainer, random_batch

EXAMPLE = PROJECT / "docs/examples/my_objective.py"
CONTRAST = {"loss.custom.contrast.objective": f"{EXAMPLE}:Contrast"}
CPU = torch.device("cpu")


class Remembering(Objective):
    """Two losses, a running mean, and the frozen start, which the blocks term has too."""

    def build(self):
        self.start, self.head = self.student.start, nn.Linear(self.student.width, 2)
        self.register_buffer("mean", torch.zeros(2))
        self.calls = []

    def forward(self, output, batch):
        found = self.head(output.summary)
        self.seen = found.detach().mean(0)
        return {"loss/pull": (found - self.mean).square().mean(), "loss/size": found.abs().mean()}

    def before_first_step(self):
        self.calls.append("first")

    def after_step(self, step, steps, finite):
        self.calls.append((step, steps))
        self.mean.lerp_(self.seen.nan_to_num(), finite / 2)


class Noisy(Remembering):
    @staticmethod
    def stage(rows, term):
        shape = rows["image"].shape[1:]
        return {"student_image": np.stack([one.integers(0, 256, shape, np.uint8) for one in term.generators(rows)])}


@pytest.fixture
def own(monkeypatch):
    """The settings that add a term `mine`: a subclass of `base` with these members."""
    module = type(sys)("mine")
    monkeypatch.setitem(plugins.loaded, "mine", module)

    def settings(base=Remembering, **members):
        module.Mine = type("Mine", (base,), members)
        return {"loss.custom.mine.objective": "mine:Mine"}

    return settings


def test_the_example_is_short_and_learns_the_contrast_of_each_patch():
    assert len(EXAMPLE.read_text().splitlines()) < 40
    changes = CONTRAST | {"loss.custom.contrast.options.channel": "2"}
    _, batch = sample_step(load_recipe("demo", TINY | changes), CPU, 8)
    assert batch["contrast"][3, 6] == pytest.approx(np.log1p(batch["image"][3, 8:16, 16:24, 2].numpy().std()))
    trainer = build_trainer(changes | {"optimizer.head_lr": 0.05})
    batch["auxiliary"] = random_batch()["auxiliary"]
    errors = [trainer.step(step, [batch])["error/contrast"] for step in range(10)]
    assert errors[-1] < errors[0] / 4


def test_the_lesion_example_shows_the_teacher_the_patch_with_a_spot_and_leaves_its_network_alone(tmp_path):
    network = untrained_network(LesionNetworkSettings(network={"image_size": 448, "width": 8}))
    network.save(Location.of(tmp_path))
    term = {"objective": f"{EXAMPLE.parent}/lesion_tokens.py:LesionTokens", "options": {"network": str(tmp_path)}}
    trainer = build_trainer({"loss.custom.spots": term, "frequency.ratio": 1 / 16})
    objective, views = trainer.model.objectives["spots"], torch.full((2, 32, 32, 3), 120, dtype=torch.uint8)
    views[0, 12, 20], views[1, 20, 4] = 255, 40
    assert objective.choose(views).tolist() == [[6], [8]]
    assert np.isfinite(trainer.step(0, [random_batch()])["mi/spots"])
    torch.testing.assert_close(objective.finder.state_dict(), network.model.state_dict(), rtol=0, atol=0)


def test_a_late_term_is_weighted_and_hears_of_its_own_steps_only(own):
    trainer = build_trainer(own() | {"loss.custom.mine": {"weight": 3, "start": 0.5}}, steps=4)
    usual = build_trainer(steps=4)
    steps = [[one.step(step, [random_batch(step)]) for one in (trainer, usual)] for step in range(4)]
    assert dict(steps[1][0]) == dict(steps[1][1])
    ours, theirs = steps[2]
    added = 3 * (ours["loss/mine/pull"] + ours["loss/mine/size"])
    assert ours["loss/total"] == pytest.approx(theirs["loss/total"] + added)
    mine = trainer.model.objectives["mine"]
    assert mine.calls == ["first", (0, 2), (1, 2)]
    assert (mine.head.training, mine.start.training) == (True, False)


def test_its_weights_and_buffers_resume_bit_for_bit(own, tmp_path):
    changes, folder = own() | {"loss.blocks_weight": 1}, Location.of(tmp_path)
    original, restored = build_trainer(changes, 4), build_trainer(changes, 4)
    for step in range(4):
        original.step(step, [random_batch(step)])
        if step == 1:
            save_checkpoint(folder, original, Progress(2), keep=1)
    for step in range(restore_checkpoint(folder, restored, pytest.fail).steps, 4):
        restored.step(step, [random_batch(step)])
    assert original.model.objectives["mine"].mean.any()
    torch.testing.assert_close(restored.model.state_dict(), original.model.state_dict(), atol=0, rtol=0)


def test_a_stage_may_change_the_students_view_alone(own):
    settings = load_recipe("demo", TINY | own(Noisy))
    (model, batch), (_, fewer) = (sample_step(settings, CPU, count) for count in (4, 2))
    assert torch.equal(fewer["student_image"], batch["student_image"][:2])
    plain = {name: tensor for name, tensor in batch.items() if name != "student_image"}
    (tokens, results), (plain_tokens, plain_results) = (
        model.run_networks(model.with_patches(b)) for b in (batch, plain)
    )
    assert not torch.equal(tokens, plain_tokens)
    assert torch.equal(results["hmi"]["target"], plain_results["hmi"]["target"])


def test_a_teachers_features_join_the_batch(own):
    def build(self):
        self.head = nn.Linear(self.student.width, self.student.target_widths["elder"])

    def forward(self, output, batch):
        return {"loss": (self.head(output.summary) - batch["elder"]).square().mean()}

    changes = own(Objective, teachers=lambda term, start: {"elder": start}, build=build, forward=forward)
    model, batch = sample_step(load_recipe("demo", TINY | changes), CPU, 4)
    assert batch["elder"].shape == (4, 32)
    assert model(batch)["loss/mine"] > 0


def test_without_reconstruction_there_is_no_decoder_and_the_rest_trains():
    trainer, batch = build_trainer({"loss.reconstruction_weight": 0}), random_batch()
    metrics, model = trainer.step(0, [batch]), trainer.model
    assert metrics["loss/total"] == pytest.approx(0.1 * metrics["loss/hmi"] + 0.05 * metrics["loss/aux"], abs=1e-7)
    assert not any("decoder" in name for name in model.state_dict())
    assert all(one.grad is not None for one in model.parameters() if one.requires_grad)
    assert preview_of(model, batch, trainer.schedule.settings.frequency, 1).reconstructions.min() == 255


@pytest.mark.parametrize(
    ("members", "changes", "message"),
    [
        ({"base": nn.Module}, {}, "must be a subclass"),
        ({"base": Objective}, {}, "must define forward"),
        ({"forward": lambda _, output, batch: output.summary.sum()}, {}, "dict with the key 'loss'"),
        ({"forward": lambda _, output, batch: {"loss": output.summary}}, {}, "loss/mine isn't one"),
        ({"forward": lambda _, output, batch: {"loss": output.summary.sum()}}, {}, "No loss depends on .*mine.head"),
        ({"forward": lambda _, output, batch: batch["absent"]}, {"loss.custom.mine.start": 0.9}, "KeyError: 'absent'"),
        ({"base": Objective, "forward": lambda self, *_: self.student.start}, {}, "in build"),
        ({"after_step": lambda _: None}, {}, "takes 1 positional argument"),
        ({"stage": lambda rows, term: {"mask": np.zeros(3)}}, {}, "one row of 'mask' for each image"),
        ({"teachers": lambda term, start: {"auxiliary": start}}, {}, "another name for its teacher"),
        ({"defaults": {"size": 1}}, {"loss.custom.mine.options.sise": 2}, "Unknown setting .*sise.*options: size"),
        ({"defaults": {"size": 1}}, {"loss.custom.mine.options.size": "big"}, "like 1, not 'big'"),
        ({}, {"loss.custom.mine.objective": "mine.Mine"}, "module:Name"),
        ({}, {"loss.custom.mine.wieght": 2}, "Unknown setting 'loss.custom.mine.wieght'"),
        ({}, {"loss.custom.other.weight": 2}, "loss.custom.other.objective=module:Class"),
        ({}, {"loss.custom": "mine:Mine"}, "loss.custom.NAME.objective=module:Class"),
        ({}, {"loss.custom.hmi.objective": "mine:Mine"}, "'hmi' can't name a term"),
        ({}, {"loss": {"reconstruction_weight": 0, "aux_weight": 0, "hmi_start": 0.1, "custom": {}}}, "first step"),
    ],
)
def test_a_mistake_is_explained_before_any_work(own, members, changes, message):
    with pytest.raises(UserError, match=message):
        check_objectives(load_recipe("demo", TINY | own(**members) | changes))


def test_changed_code_makes_another_run_and_a_comment_doesnt(tmp_path):
    file = shutil.copy(EXAMPLE, tmp_path / "edited_objective.py")
    settings = load_recipe("demo", {"loss.custom.contrast.objective": f"{file}:Contrast"})
    first = settings.decisive()
    file.write_text("# A remark.\n" + file.read_text())
    assert settings.decisive() == first
    file.write_text(file.read_text().replace("log1p", "sqrt"))
    assert settings.decisive() != first


def test_a_search_varies_its_weight_and_options(tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"loss:\n  custom:\n    contrast: {{objective: '{EXAMPLE}:Contrast'}}")
    (tmp_path / "space.yaml").write_text(
        "search: {recipe: recipe.yaml}\n"
        "grid: {loss.custom.contrast.weight: [0, 1e-2], loss.custom.contrast.options.channel: [0]}"
    )
    space = load_space(tmp_path / "space.yaml")
    off, on = (space.settings(row) for row in space.rows)
    assert (on.loss.custom["contrast"].weight, on.loss.custom["contrast"].options) == (0.01, {"channel": 0})
    assert [list(stream_stages(settings, 14).scorers) for settings in (off, on)] == [["hmi"], ["hmi", "contrast"]]
