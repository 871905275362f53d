import dataclasses

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import ttest_rel, zscore

from retlab.reports.search_findings import training_findings
from retlab.reports.search_report import candidate_rows, search_report
from retlab.search.journal import Trial
from retlab.search.ranking import PairedScores, rank
from retlab.search.space import load_space
from retlab.stats.bootstrap import bootstrap


def page_without_intervals(space, trials, start):
    candidates, paired = rank(trials), PairedScores(mean_over_patients(np.zeros(20)), {})
    findings = training_findings(space, candidates, start, next(iter(start)), paired, "")
    return search_report(space, trials, candidates, findings, synthetic=True)[0]


def mean_over_patients(values):
    estimate = bootstrap(lambda counts: {"mean": values @ counts / counts.sum(0)}, len(values), 2000, 0)["mean"]
    return dataclasses.replace(estimate, cases=len(values))


@pytest.mark.parametrize(("gain", "won"), [(0.01, True), (0.001, False), (-0.01, False)])
def test_a_sweep_of_one_seed_has_paired_intervals_and_only_a_clear_gain_wins(tmp_path, monkeypatch, gain, won):
    (tmp_path / "space.yaml").write_text("search: {recipe: paper-aux}\ngrid: {loss.hmi_weight: [0, 0.1]}")
    space, random = load_space(tmp_path / "space.yaml"), np.random.default_rng(0)
    start = random.normal(0.7, 0.2, 400)  # patients differ far more than encoders, so only pairing shows a gain
    noise = zscore(random.normal(size=(2, 400)), axis=1) * 0.02
    scores = [start + noise[0] - 0.02, start + noise[1] + gain]
    trials = [Trial(number, row, 0, "finished", scores[number].mean()) for number, row in enumerate(space.rows)]
    paired = PairedScores(mean_over_patients(start), dict(enumerate(map(mean_over_patients, scores))))
    candidates = rank(trials)
    findings = training_findings(space, candidates, {"auroc": start.mean()}, "auroc", paired, "")
    assert findings.won == won
    assert "At loss.hmi_weight=0, the loss still contains reconstruction, aux." in findings.answer

    best = candidate_rows(space, candidates, paired)[0]
    over_start, over_zero = (ttest_rel(scores[1], other).confidence_interval() for other in (start, scores[0]))
    assert (best["gain_ci_low"], best["gain_ci_high"]) == pytest.approx(over_start, abs=4e-4)
    assert (best["gain_of_hmi_ci_low"], best["gain_of_hmi_ci_high"]) == pytest.approx(over_zero, abs=4e-4)

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    search_report(space, trials, candidates, findings, synthetic=True)
    absolute, gained = ([line.get_ydata() for line in axis.lines if line.get_marker() == "_"] for axis in drawn[0].axes)
    assert absolute[1] == pytest.approx(start.mean() + np.array(over_start), abs=4e-4)
    assert gained[0] == pytest.approx(over_zero, abs=4e-4)


def test_an_ablation_gives_each_terms_share_with_its_interval():
    space, random = load_space("terms"), np.random.default_rng(0)
    scores = random.normal(0.7, 0.02, (len(space.rows), 400))
    trials = [Trial(number, row, 0, "finished", scores[number].mean()) for number, row in enumerate(space.rows)]
    paired = PairedScores(mean_over_patients(np.zeros(400)), dict(enumerate(map(mean_over_patients, scores))))
    recipe = next(row for row in candidate_rows(space, rank(trials), paired) if row["score"] == trials[0].score)
    for without, term in enumerate(("hmi", "start_views", "lesions", "reconstruction"), 1):
        found = recipe[f"gain_of_{term}_ci_low"], recipe[f"gain_of_{term}_ci_high"]
        assert found == pytest.approx(ttest_rel(scores[0], scores[without]).confidence_interval(), abs=4e-4)
    assert list(map(space.describe, space.rows[:2])) == ["the recipe as it is", "loss.hmi_weight=0"]


def test_a_setting_that_no_trial_has_changed_yet_gets_no_panel(monkeypatch):
    space, drawn = load_space("terms"), []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    trials = [Trial(n, row, 0, "finished", 0.9 + n / 1000) for n, row in enumerate(space.rows[:2])]
    page_without_intervals(space, trials, {"auroc": 0.8})
    assert {axis.get_xlabel().splitlines()[0] for axis in drawn[0].axes} == {"λ hmi (loss.hmi_weight)"}


def test_a_data_efficiency_report_draws_each_task_and_keeps_notes_as_text(tmp_path):
    space = load_space("data_efficiency")
    names = ["validation/macro_auroc", "validation/macro_auprc", "validation/a/dr/auroc", "validation/b/amd/auroc"]
    trials = []
    for seed in space.seeds:
        for row in space.rows:
            score = 0.6 + 0.01 * seed + 0.1 * row["train.data_fraction"] ** 0.5
            metrics = dict.fromkeys(names, score) | {"photographs": 900 * row["train.data_fraction"]}
            trials.append(Trial(len(trials), row, seed, "finished", score, metrics=metrics, note="<script>"))
    page = page_without_intervals(space, trials, dict.fromkeys(names, 0.8))
    (tmp_path / "report.html").write_text(page)
    assert "train.data_fraction=1, with validation AUROC 0.710 ± 0.010" in page
    assert "No candidate beat the start" in page
    assert (page.count("<img"), "Each task" in page, "<script>" in page) == (3, True, False)


def test_a_report_of_many_settings_has_no_crowded_legend_and_gives_held_out_scores(tmp_path, monkeypatch):
    rows = "rows: [{optimizer.lr: 0.001, model.mask_ratio: 0.5}, {loss.hmi_weight: 1}, {augment.min_scale: 0.3}]"
    (tmp_path / "space.yaml").write_text(f"{rows}\ngrid: {{loss.bound: [infonce, donsker-varadhan]}}")
    space, legends, save = load_space(tmp_path / "space.yaml"), [], Figure.savefig

    def note_legends(figure, *arguments, **options):
        found = [*figure.legends, *filter(None, (axis.get_legend() for axis in figure.axes))]
        legends.extend(text.get_text() for legend in found for text in legend.get_texts())
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", note_legends)
    names = ["validation/macro_auroc", "validation/macro_auprc", "validation/macro_held_out_auroc"]
    metrics, start = (dict(zip(names, values, strict=True)) for values in ((0.9, 0.5, 0.8765), (0.8, 0.4, 0.7654)))
    trials = [Trial(n, row, 0, "finished", 0.9 + n / 1000, metrics=metrics) for n, row in enumerate(space.rows[:6])]
    page = page_without_intervals(space, trials, start)
    assert (page.count("0.8765"), page.count("0.7654")) == (6, 1)
    assert 0 < max(map(len, legends)) < 40


def test_a_setting_whose_value_is_a_list_is_drawn(tmp_path):
    (tmp_path / "space.yaml").write_text("grid: {export.other_blends: [[], [0.5]], loss.hmi_weight: [0.1, 1]}")
    space, start = load_space(tmp_path / "space.yaml"), {"auroc": 0.8}
    trials = [Trial(n, row, 0, "finished", 0.9 + n / 1000, metrics=start) for n, row in enumerate(space.rows)]
    page = page_without_intervals(space, trials, start)
    assert "export.other_blends=[0.5], loss.hmi_weight=1" in page
    assert page.count("<img") >= 2
