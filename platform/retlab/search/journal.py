"""Every trial of a search, saved as it starts and as it ends. A search resumes from this alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from retlab.io.storage import Location

TRIALS_PER_FILE = 50
State = Literal["running", "finished", "stopped", "failed"]


@dataclass
class Trial:
    """One candidate with one seed, and how it went."""

    number: int
    values: dict[str, Any]
    seed: int
    state: State = "running"
    score: float | None = None  # of a finished trial
    midway: float | None = None  # the score on which early stopping judges it
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    ended: float | None = None  # Unix time
    note: str = ""
    mlflow_run_id: str | None = None

    @property
    def name(self) -> str:
        """Of its folders."""
        return f"trial-{self.number:05d}"

    @property
    def title(self) -> str:
        """In dashboards, as in `3 · hmi_weight=0.1, seed=0`."""
        settings = [f"{key.partition('.')[2]}={shown(value)}" for key, value in self.values.items()]
        return f"{self.number} · {', '.join([*settings, f'seed={self.seed}'])}"


@dataclass(frozen=True)
class Report:
    """From a trial to the driver."""

    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0
    midway: bool = False  # early stopping may judge these metrics
    end: State | None = None
    note: str = ""
    outage: str = ""  # storage or nodes failed, which ends the search and says nothing of the trial


class Journal:
    """The trials of a search, in order."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        files = [entry.path for entry in folder.files() if entry.path.endswith(".json")]
        self.trials = [Trial(**stored) for name in files for stored in (folder / name).read_json()]

    def save(self, trial: Trial) -> None:
        """A new trial takes the next number."""
        if trial.number == len(self.trials):
            self.trials.append(trial)
        first = trial.number - trial.number % TRIALS_PER_FILE
        together = self.trials[first : first + TRIALS_PER_FILE]
        (self.folder / f"{first:09d}.json").write_json([vars(neighbour) for neighbour in together], indent=None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def shown(value: Any) -> str:
    """A searched value, which may be a number, a word, a list or unset."""
    if value is None:
        return "unset"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
