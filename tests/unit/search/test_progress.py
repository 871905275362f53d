from retlab import tracking
from retlab.io.storage import Location
from retlab.search.journal import Journal, Report
from retlab.search.space import load_space
from retlab.workflows.search_progress import SearchProgress


def test_only_a_midway_score_below_the_median_stops_a_trial(tmp_path):
    folder, tracker = Location.of(tmp_path), tracking.Tracker("stopping")
    with tracker.run("search", {}, {}) as parent:
        journal = Journal(folder / "journal")
        progress = SearchProgress(load_space("loss_weights_tpe"), "auroc", journal, folder, tracker, parent, print)
        for score in (0.8, 0.7, 0.6, 0.5, 0.64, 0.9):
            number = progress.begin().number
            assert progress.observe(number, Report({"auroc": 0.1}, 1))
            if progress.observe(number, Report({"auroc": score}, 7, midway=True)):
                progress.observe(number, Report({"auroc": score}, 10, end="finished"))
    trials = Journal(folder / "journal").trials
    assert [trial.score for trial in trials] == [0.8, 0.7, 0.6, 0.5, None, 0.9]
    assert (trials[4].state, tracker.client.get_run(trials[4].mlflow_run_id).info.status) == ("stopped", "KILLED")
