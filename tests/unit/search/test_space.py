import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retlab.config.loading import load_recipe
from retlab.config.settings import FrequencySettings
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.pretraining.schedules import Schedule
from retlab.search.journal import Journal, Trial
from retlab.search.proposals import Proposer
from retlab.search.ranking import importance, rank
from retlab.search.space import as_earlier_releases_loaded, load_space
from retlab.workflows.training_search import midway_share
from support import PROJECT


def space_of(tmp_path, text, **overrides):
    (tmp_path / "space.yaml").write_text(text)
    return load_space(tmp_path / "space.yaml", overrides)


def proposed(space, count, score=lambda values: 0):
    trials = []
    proposer = Proposer(space, trials)
    for _ in range(count):
        trials.append(trial := proposer.next())
        trial.state, trial.score = "finished", score(trial.values)
        proposer.tell(trial)
    return trials


def test_every_shipped_space_loads():
    trials = {path.stem: load_space(path).trials for path in PROJECT.glob("tune_spaces/*.yaml")}
    assert trials == {
        "filter": 10000,
        "loss_weights": 24,
        "loss_weights_tpe": 40,
        "ablation": 12,
        "data_efficiency": 21,
        "hmi_weight": 4,
        "terms": 8,
        "recipe": 18,
        "teachers": 60,
    }


def test_the_papers_filter_is_the_first_trial():
    space = load_space("filter")
    assert len(space.keys) == 8
    assert space.settings(proposed(space, 1)[0].values).frequency == FrequencySettings()


def test_a_grid_runs_whole_with_one_seed_before_the_next():
    trials = proposed(load_space("ablation"), 12)
    assert [trial.seed for trial in trials] == [0] * 4 + [1] * 4 + [2] * 4
    assert len({(str(trial.values), trial.seed) for trial in trials}) == 12


def test_tpe_closes_in_on_a_known_optimum_and_keeps_it_when_it_forgets(tmp_path, monkeypatch):
    monkeypatch.setattr("retlab.search.proposals.LATEST_REMEMBERED", 20)
    monkeypatch.setattr("retlab.search.proposals.FORGET_EVERY", 25)
    space = space_of(
        tmp_path, "search: {trials: 9}\ntpe: {loss.hmi_weight: {low: 0, high: 10}, loss.aux_weight: [0, 1]}"
    )
    trials = proposed(space, 100, lambda values: -abs(values["loss.hmi_weight"] - 7))
    assert np.median([trial.score for trial in trials[-25:]]) > -0.7  # random draws give -2.5
    assert importance(trials, space.keys)["loss.hmi_weight"] > 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {loss.hmi_wieght: [0]}", "Did you mean 'loss.hmi_weight'"),
        ("grid: {loss.hmi_weight: [0, -1]}", "greater than or equal to 0"),
        ("gird: {loss.hmi_weight: [0]}", "holds only"),
        ("grid: {seed: [0, 1]}", "Use search.seeds"),
        ("tpe: {loss.hmi_weight: {low: 0, high: 1}}", "needs a number of trials"),
        ("tpe: {loss.hmi_weight: {low: 0, high: 1, log: true}}", "above zero on a log scale"),
        ("tpe: {loss.hmi_weight: 3}", "takes {low"),
        ("search: {trials: 2}\ntpe: {model.mask_ratio: {low: 0.5, high: 1}}", "less than 1"),
        ("search: {objective: dice}\ngrid: {optimizer.lr: [1]}", "Dice depends only"),
        ("search: {trials: 3}\ngrid: {optimizer.lr: [1, 2]}", "only 2 trials"),
        ("set: {seed: 1}", "either `tpe`"),
        ("grid: [", "not valid YAML"),
    ],
)
def test_a_wrong_space_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        space_of(tmp_path, text)


@given(st.floats(0, 0.95), st.floats(0, 0.95), st.integers(1, 500))
def test_no_trial_is_probed_before_highfreqmi_has_trained_its_encoder(hmi_start, freeze, steps):
    space = load_space("loss_weights_tpe", {"loss.hmi_start": hmi_start, "optimizer.freeze_encoder": freeze})
    schedule = Schedule(space.base, steps).probing_at(midway_share(space))
    first = next(step for step in range(steps + 1) if schedule.probes_after(step))
    phase = schedule.phase(first - 1)
    assert first > 0
    assert "hmi" in phase.terms
    assert phase.encoder_trains


def test_candidates_rank_by_their_mean_and_a_lost_seed_counts_against():
    scores = {"lucky": [0.9, 0.5], "steady": [0.8, 0.8], "diverges": [0.95, None]}
    trials = [
        Trial(0, {"name": name}, seed, "finished" if score else "failed", score)
        for name, found in scores.items()
        for seed, score in enumerate(found)
    ]
    assert [candidate.values["name"] for candidate in rank(trials)] == ["steady", "lucky", "diverges"]


def test_the_journal_reads_back_across_its_files(tmp_path):
    journal = Journal(Location.of(tmp_path))
    for number in range(52):
        journal.save(Trial(number, {"x": number / 7}, 0))
    journal.trials[3].state = "failed"
    journal.save(journal.trials[3])
    assert Journal(Location.of(tmp_path)).trials == journal.trials


def test_a_search_that_began_when_small_left_the_vit_alone_is_recognised():
    then = load_recipe("small-vit").decisive()
    assert load_space("loss_weights").base.decisive() != then
    assert then in [space.base.decisive() for space in as_earlier_releases_loaded("loss_weights")]
