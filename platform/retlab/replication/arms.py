"""The study's arms. The careful ones differ in epochs so that each costs the same arithmetic, within 6%."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from retlab.config.loading import Overrides, load_recipe, resolve
from retlab.config.settings import LossSettings, OptimizerSettings, PretrainSettings

START = "start"
NO_AUX = {"loss.aux_weight": 0}


@dataclass(frozen=True)
class Arm:
    """One way of pre-training: a recipe, and changes to it."""

    title: str
    recipe: str
    changes: dict[str, Any] = field(default_factory=dict)
    one_seed: bool = False

    def settings(self, overrides: Overrides, seed: int) -> PretrainSettings:
        given = resolve(PretrainSettings, overrides, load_recipe(self.recipe, self.changes).model_dump())
        return given.model_copy(update={"seed": seed})


ARMS = {
    "default": Arm("The tuned ViT recipe", "small-vit"),
    "mae": Arm("MAE", "careful", NO_AUX | {"loss.hmi_weight": 0, "train.epochs": 5}),
    "retmae": Arm("RetMAE", "careful", NO_AUX),
    "retmae-aux": Arm("RetMAE, auxiliary term", "careful", {"train.epochs": 3}),
    "paper": Arm(
        "RetMAE, the paper's settings",
        "careful",
        {"loss": LossSettings().model_dump(), "optimizer": OptimizerSettings().model_dump()},
        one_seed=True,
    ),
    "retmae-weak": Arm("RetMAE, weight 0.01", "careful", NO_AUX | {"loss.hmi_weight": 0.01}, one_seed=True),
    "retmae-strong": Arm("RetMAE, weight 1", "careful", NO_AUX | {"loss.hmi_weight": 1}, one_seed=True),
}
PAPER_ARMS = {  # the paper's own rows in its tables, at full size
    "mae": Arm("MAE", "mae"),
    "retmae": Arm("RetMAE", "paper"),
    "mae-aux": Arm("MAE, auxiliary term", "paper-aux", {"loss.hmi_weight": 0}),
    "retmae-aux": Arm("RetMAE, auxiliary term", "paper-aux"),
}
PAPER_ARMS |= {f"retmae-{w}": Arm(f"RetMAE, weight {w}", "paper", {"loss.hmi_weight": w}) for w in (1, 0.01)}
PAPER_ARMS |= {
    f"mae-aux-{w}": Arm(f"MAE, auxiliary weight {w}", "paper-aux", {"loss.hmi_weight": 0, "loss.aux_weight": w})
    for w in (1, 0.1)
}


def title_of(arm: str) -> str:
    return "The starting encoder" if arm == START else ARMS[arm].title
