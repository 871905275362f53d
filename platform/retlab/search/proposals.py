"""Which trial comes next: the grid in order, or Optuna's TPE."""

from __future__ import annotations

import heapq
import statistics
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from retlab.config.search import Range
from retlab.search.journal import Trial
from retlab.search.space import Space, Values

# TPE's cost grows with its history. So it remembers the best and the latest trials, chosen again now and then.
BEST_REMEMBERED, LATEST_REMEMBERED, FORGET_EVERY = 50, 200, 100
RIVALS_BEFORE_STOPPING = 4


class Proposer:
    """Chooses each trial's values and seed. `trials` is the journal's list, which grows as the search goes on."""

    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self.space, self.trials = space, trials
        self._distributions = {key: _distribution(space, key) for key in space.ranges}
        self._study: optuna.Study | None = None
        self._asked: dict[int, optuna.Trial] = {}

    def next(self) -> Trial:
        space, number = self.space, len(self.trials)
        if space.rows:  # the whole grid with one seed first, so that a part of it is already an answer
            repeat, row = divmod(number, len(space.rows))
            return Trial(number, space.rows[row], space.seeds[repeat])
        if repeat := number % len(space.seeds):
            return Trial(number, self.trials[-1].values, space.seeds[repeat])
        if self._study is None or number % FORGET_EVERY < len(space.seeds):
            self._study, self._asked = self._new_study(), {}
        self._asked[number] = asked = self._study.ask(self._distributions)
        return Trial(number, {key: asked.params[key] for key in space.keys}, space.seeds[0])

    def tell(self, trial: Trial) -> None:
        if self._study is None:
            return
        if asked := self._asked.pop(trial.number, None):
            self._study.tell(asked, trial.score, _state(trial))
        else:
            self._study.add_trial(self._as_optuna(trial))

    def _new_study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = (self.space.base.seed + len(self.trials)) % 2**32
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        ended = [trial for trial in self.trials if trial.state != "running"]
        older, latest = ended[:-LATEST_REMEMBERED], ended[-LATEST_REMEMBERED:]
        scored = [trial for trial in older if trial.score is not None]
        best = heapq.nlargest(BEST_REMEMBERED, scored, key=lambda trial: trial.score or 0)
        study.add_trials(map(self._as_optuna, best + latest))
        if not self.trials:
            study.enqueue_trial(self._own_values())
        return study

    def _own_values(self) -> Values:
        """The recipe's values, where the space holds them."""
        own = {key: self.space.own_value(key) for key in self.space.keys}
        return {key: value for key, value in own.items() if _holds(self.space.ranges[key], value)}

    def _as_optuna(self, trial: Trial) -> optuna.trial.FrozenTrial:
        return create_trial(
            state=_state(trial), value=trial.score, params=trial.values, distributions=self._distributions
        )


def is_behind(trial: Trial, trials: Sequence[Trial]) -> bool:
    """The median stopping rule."""
    rivals = [other.midway for other in trials if other.midway is not None and other is not trial]
    enough = len(rivals) >= RIVALS_BEFORE_STOPPING
    return enough and trial.midway is not None and trial.midway < statistics.median(rivals)


def _state(trial: Trial) -> TrialState:
    """TPE ignores a failed trial, and would propose its like again. A pruned one counts among the worst."""
    return TrialState.COMPLETE if trial.state == "finished" else TrialState.PRUNED


def _distribution(space: Space, key: str) -> BaseDistribution:
    bounds = space.ranges[key]
    if not isinstance(bounds, Range):
        return CategoricalDistribution(bounds)
    if space.is_whole(key):
        return IntDistribution(int(bounds.low), int(bounds.high), log=bounds.log)
    return FloatDistribution(bounds.low, bounds.high, log=bounds.log)


def _holds(bounds: Range | list[object], value: object) -> bool:
    if isinstance(bounds, Range):
        return isinstance(value, int | float) and bounds.low <= value <= bounds.high
    return value in bounds
