"""What a search space's YAML may hold."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from retlab.config.section import OpenFraction, Section, Seed, Several

Choices = Annotated[list[Any], Field(min_length=1)]


class SearchSettings(Section):
    """How a search runs and ranks its trials."""

    objective: Literal["auroc", "dice"] = "auroc"
    """`auroc` pre-trains and probes on validation data. `dice` scores the filter against masks."""
    recipe: str = "small"
    """The recipe that the trials change. `--recipe` sets it."""
    trials: PositiveInt | None = None
    """Trials in all, each seed counting as one. Unset, the whole grid. `--trials` sets it."""
    seeds: Several[Seed] = ()
    """Each candidate is pre-trained once with each. Unset, the recipe's seed."""
    tasks: Several[str] = ()
    """The tasks or rules whose mean AUROC ranks a trial. Unset, all."""
    score_on: Literal["validation", "cross-validation"] = "validation"
    """`cross-validation` also scores the training patients. It suits an --eval that has none of --data's patients."""
    early_stopping: bool = False
    """Stop a trial that is below the median of the others halfway through its HighFreqMI phase."""
    concurrency: PositiveInt = 8
    """The most trials at once. Fewer run if the cluster can't feed them."""
    dice_level: Literal["token", "pixel"] = "token"
    """Compare the chosen tokens with the mask, or the same share of the strongest pixels."""
    held_out: OpenFraction = 1 / 3
    """Share of patients kept out of a filter search, where a dataset has no `val` or `test` split."""
    max_photographs: Annotated[int, Field(ge=2)] = 200
    """The most photographs of each dataset that a filter search uses, and the most that it holds out."""


class Range(Section):
    """The bounds of a setting that TPE draws."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above zero on a log scale")
        return self


class SpaceFile(Section):
    """A search space, as its YAML file has it."""

    search: SearchSettings = SearchSettings()
    set: dict[str, Any] = {}
    rows: list[dict[str, Any]] = []
    grid: dict[str, Choices] = {}
    tpe: dict[str, Any] = {}  # each a Range or Choices
