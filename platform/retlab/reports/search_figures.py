"""A search's figures. A dashed line is always the starting encoder, or the recipe's own filter."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from retlab.config.loss_weights import weighted_term
from retlab.config.search import Range
from retlab.reports.figures import LEGEND_BESIDE, Drawing, colour
from retlab.reports.search_findings import SearchFindings, zero_weight_notes
from retlab.search.journal import Trial, is_number, shown
from retlab.search.ranking import PairedScores, RankedCandidate, without_term
from retlab.search.space import Space
from retlab.stats.bootstrap import Estimate

MANY_TRIALS = 300
LINES_APART = 0.05  # of the distance between two values, so that the lines' intervals don't hide each other
NOTE_WIDTH = 70  # characters


@dataclass(frozen=True)
class SearchFigures:
    """Draws a search's candidates, which come best first."""

    space: Space
    candidates: Sequence[RankedCandidate]
    findings: SearchFindings

    def sensitivity(self) -> Drawing:
        """The score against each setting. Beside each loss weight that was also tried at zero is its term's gain."""
        keys, paired = self._varied_keys() or self.space.keys, self.findings.paired
        panels = []  # a setting, and whether the panel shows its term's gain
        for key in keys:
            panels.append((key, False))
            if paired and self.space.has_lines and self._has_zero_arm(key):
                panels.append((key, True))
        per_row, size = (2, (5.4, 4.0)) if len(keys) < 3 or self.space.has_lines else (3, (3.6, 2.9))
        notes = zero_weight_notes(self.space, self.candidates) if paired and self.space.has_lines else {}
        with (drawing := Drawing())(len(panels), per_row, size) as axes:
            for axis, (key, is_gain) in zip(axes, panels, strict=True):
                if paired and is_gain:
                    self._gain_of_term(axis, key, paired)
                else:
                    self._against(axis, key, None, self.findings.reference)
                    axis.set(ylabel=self.findings.label)
                    if key in notes:
                        axis.set(xlabel=f"{_title(key)}\n{textwrap.fill(notes[key], NOTE_WIDTH)}")
        return drawing

    def by_task(self, start: Mapping[str, float]) -> Drawing:
        """For a space of one setting. `start` has the starting encoder's value of each metric to draw."""
        with (drawing := Drawing())(len(start), size=(3.6, 3.2)) as axes:
            for axis, (metric, value) in zip(axes, start.items(), strict=True):
                self._against(axis, self.space.keys[0], metric, value)
                axis.set(title=", ".join(metric.split("/")[1:-1]), ylabel="Validation AUROC")
        return drawing

    def heat_map(self, across: str, up: str) -> Drawing:
        with (drawing := Drawing())(size=(6.4, 4.4)) as (axis,):
            draw = self._cells if self.space.rows else self._scatter
            draw(axis, across, up)
        return drawing

    def history(self, trials: Sequence[Trial]) -> Drawing:
        numbers, scores = np.array([(trial.number, trial.score) for trial in trials if trial.score is not None]).T
        with (drawing := Drawing())(size=(8, 3.4)) as (axis,):
            axis.scatter(numbers, scores, color=colour(0), label="finished", **_dot_style(len(scores)))
            axis.step(numbers, np.maximum.accumulate(scores), where="post", color=colour(1), label="best so far")
            for state, marker in (("stopped", "v"), ("failed", "x")):
                if lost := [trial.number for trial in trials if trial.state == state]:
                    floor = axis.get_xaxis_transform()
                    axis.plot(lost, [0.02] * len(lost), marker, color=colour(6), transform=floor, label=state)
            self._reference(axis, self.findings.reference)
            axis.set(xlabel="Trial", ylabel=self.findings.label)
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
            axis.legend(**LEGEND_BESIDE)
        return drawing

    def importance(self, shares: Mapping[str, float]) -> Drawing:
        keys = sorted(shares, key=shares.__getitem__)
        with (drawing := Drawing())(size=(6, 0.8 + 0.3 * len(shares))) as (axis,):
            axis.bar_label(axis.barh(keys, [shares[key] for key in keys], color=colour(0)), fmt="{:.0%}", padding=3)
            axis.set(xlabel="Share of importance", xlim=(0, 1.1))
        return drawing

    def _varied_keys(self) -> list[str]:
        """A search of only its first trials may have left some at one value."""
        best = self.candidates[0]
        return [key for key in self.space.keys if any(one.values[key] != best.values[key] for one in self.candidates)]

    def _against(self, axis: Any, key: str, metric: str | None, reference: float) -> None:
        """A metric, or else the score, against one setting."""

        def scores(candidate: RankedCandidate) -> list[float]:
            return [trial.metrics.get(metric, np.nan) for trial in candidate.trials] if metric else candidate.scores

        place = self._scale(axis, "x", key)
        if self.space.has_lines:
            for index, (others, line) in enumerate(self._lines(key).items()):
                xs = [place(candidate.values[key]) + index * LINES_APART for candidate in line]
                ys = [scores(candidate) for candidate in line]
                axis.plot(xs, list(map(np.mean, ys)), "o-", color=colour(index), markersize=4, label=others)
                axis.fill_between(xs, list(map(min, ys)), list(map(max, ys)), color=colour(index), alpha=0.15, lw=0)
                if not metric and (paired := self.findings.paired):
                    _intervals(axis, xs, list(map(paired.gain, line)), reference, colour(index))
        else:
            points = np.array([(place(c.values[key]), score) for c in self.candidates for score in scores(c)])
            best = self.candidates[0]
            axis.scatter(*points.T, color=colour(0), **_dot_style(len(points)))
            axis.plot(place(best.values[key]), np.mean(scores(best)), "*", color=colour(1), markersize=11, label="best")
        self._reference(axis, reference)
        _legend_above(axis, 1.08 if metric else 1)

    def _has_zero_arm(self, key: str) -> bool:
        return bool(weighted_term(key)) and any(without_term(arm, key, self.candidates) for arm in self.candidates)

    def _gain_of_term(self, axis: Any, key: str, paired: PairedScores) -> None:
        place = self._scale(axis, "x", key)
        for index, (others, line) in enumerate(self._lines(key).items()):
            zero, *weighted = line
            if zero.values[key] == 0:
                xs = [place(candidate.values[key]) + index * LINES_APART for candidate in line]
                ys = [candidate.mean - zero.mean for candidate in line]
                axis.plot(xs, ys, "o-", color=colour(index), markersize=4, label=others)
                _intervals(axis, xs[1:], [paired.gain(candidate, zero) for candidate in weighted], 0, colour(index))
        axis.axhline(0, color="black", linestyle=":", linewidth=1, label=f"{_symbol(key)} = 0")
        axis.set(ylabel=f"AUROC gained over {_symbol(key)} = 0")
        _legend_above(axis)

    def _lines(self, key: str) -> dict[str, list[RankedCandidate]]:
        """Candidates that differ in this setting alone, by their other values. Lone ones count only if all are."""
        lines = defaultdict(list)
        levels = self._levels(key)
        for candidate in sorted(self.candidates, key=lambda candidate: levels.index(candidate.values[key])):
            lines[self._other_settings(candidate, key)].append(candidate)
        return {others: line for others, line in sorted(lines.items()) if len(line) > 1} or lines

    def _other_settings(self, candidate: RankedCandidate, key: str) -> str:
        others = {other: value for other, value in candidate.values.items() if other != key}
        if self.space.is_ablation:
            others = self.space.changes(others)
        label = ", ".join(f"{_symbol(other)} = {shown(value)}" for other, value in others.items())
        return label or ("the rest as in the recipe" if self.space.is_ablation else "mean")

    def _cells(self, axis: Any, across: str, up: str) -> None:
        """The best candidate of each cell, coloured by its distance from the reference."""
        columns, rows = self._levels(across), self._levels(up)
        cells = {(rows.index(c.values[up]), columns.index(c.values[across])): c for c in reversed(self.candidates)}
        means = np.full((len(rows), len(columns)), np.nan)
        reach = max(1e-6, *(abs(candidate.mean - self.findings.reference) for candidate in cells.values()))
        for (row, column), candidate in cells.items():
            means[row, column] = candidate.mean
            spread = "" if candidate.sd is None else f"\n± {candidate.sd:.3f}"
            ink = "white" if abs(candidate.mean - self.findings.reference) > 0.6 * reach else "black"
            axis.text(column, row, f"{candidate.mean:.3f}{spread}", ha="center", va="center", color=ink)
        limits = {"vmin": self.findings.reference - reach, "vmax": self.findings.reference + reach}
        image = axis.imshow(means, "RdBu", origin="lower", aspect="auto", **limits)
        axis.set_xticks(range(len(columns)), list(map(shown, columns)))
        axis.set_yticks(range(len(rows)), list(map(shown, rows)))
        axis.set(xlabel=_title(across), ylabel=_title(up), facecolor="#d9d9d9")
        self._reference(axis.figure.colorbar(image, label=self.findings.label).ax, self.findings.reference)

    def _scatter(self, axis: Any, across: str, up: str) -> None:
        x, y = self._scale(axis, "x", across), self._scale(axis, "y", up)
        points = np.array([(x(c.values[across]), y(c.values[up]), c.mean) for c in reversed(self.candidates)])
        size = 8 if len(points) > MANY_TRIALS else 60
        dots = axis.scatter(*points.T[:2], size, points[:, 2], cmap="viridis", linewidths=0)
        bar = axis.figure.colorbar(dots, label=self.findings.label).ax
        if points[:, 2].min() <= self.findings.reference <= points[:, 2].max():
            self._reference(bar, self.findings.reference)

    def _scale(self, axis: Any, side: str, key: str) -> Any:
        """Set up the x or y axis for a setting, and return the function from its values to their places."""
        line, bounds = getattr(axis, f"{side}axis"), self.space.ranges.get(key)
        axis.set(**{f"{side}label": _title(key)})
        if not isinstance(bounds, Range):  # evenly spaced, so that zero has a place beside powers of ten
            levels = self._levels(key)
            line.set_ticks(range(len(levels)), list(map(shown, levels)))
            return levels.index
        if bounds.log:
            axis.set(**{f"{side}scale": "log", f"{side}lim": (bounds.low / 1.2, bounds.high * 1.2)})
            line.set_major_formatter(FuncFormatter(lambda value, _: shown(float(value))))
            line.set_minor_formatter(NullFormatter())
            if bounds.high / bounds.low < 30:  # too few powers of ten to label
                line.set_ticks([float(f"{value:.1g}") for value in np.geomspace(bounds.low, bounds.high, 4)])
        elif self.space.is_whole(key):
            line.set_major_locator(MaxNLocator(integer=True))
        return float

    def _levels(self, key: str) -> list[Any]:
        values = {str(c.values[key]): c.values[key] for c in self.candidates}.values()  # a list can't be hashed
        return sorted(values, key=lambda value: (0, value, "") if is_number(value) else (1, 0, str(value)))

    def _reference(self, axis: Any, value: float) -> None:
        axis.axhline(value, color="black", linestyle="--", linewidth=1, label=self.findings.reference_name)


def _symbol(key: str) -> str:
    return f"λ {term}" if (term := weighted_term(key)) else key


def _title(key: str) -> str:
    return f"{_symbol(key)} ({key})" if weighted_term(key) else key


def _intervals(axis: Any, xs: Sequence[float], gains: Sequence[Estimate | None], baseline: float, ink: str) -> None:
    """A bar for each gain over the baseline that has an interval."""
    for x, gain in zip(xs, gains, strict=True):
        if gain and not gain.withheld:
            axis.plot([x, x], baseline + np.array(gain.interval()), "_-", color=ink, linewidth=1, markersize=7)


def _legend_above(axis: Any, height: float = 1) -> None:
    axis.legend(frameon=False, fontsize=8, loc="lower center", bbox_to_anchor=(0.5, height), ncols=2)


def _dot_style(count: int) -> dict[str, float]:
    return {"s": 4, "alpha": 0.3, "linewidths": 0} if count > MANY_TRIALS else {"s": 18}
