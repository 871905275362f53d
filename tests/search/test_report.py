from retlab.reports.search_report import search_report, training_findings
from retlab.search.journal import Trial
from retlab.search.ranking import rank
from retlab.search.space import load_space


def test_a_data_efficiency_report_draws_each_task_and_keeps_notes_as_text(tmp_path):
    space = load_space("data_efficiency")
    names = ["validation/macro_auroc", "validation/macro_auprc", "validation/a/dr/auroc", "validation/b/amd/auroc"]
    trials = []
    for seed in space.seeds:
        for row in space.rows:
            score = 0.6 + 0.01 * seed + 0.1 * row["train.data_fraction"] ** 0.5
            metrics = dict.fromkeys(names, score) | {"photographs": 900 * row["train.data_fraction"]}
            trials.append(Trial(len(trials), row, seed, "finished", score, metrics=metrics, note="<script>"))
    candidates = rank(trials)
    findings = training_findings(candidates[0], dict.fromkeys(names, 0.8), names[0], "a and b")
    page = search_report(space, trials, candidates, findings, synthetic=True)
    (tmp_path / "report.html").write_text(page)
    assert "train.data_fraction=1, with validation AUROC 0.710 ± 0.010" in page
    assert "No candidate beat the start" in page
    assert (page.count("<img"), "Each task" in page, "<script>" in page) == (3, True, False)
