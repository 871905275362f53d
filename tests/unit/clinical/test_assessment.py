from types import SimpleNamespace

import numpy as np
import pytest

from retlab.clinical.assessment import _breakdowns, subgroup_warnings
from retlab.clinical.outcomes import Outcome
from retlab.config.fit import ValidateSettings
from retlab.config.loading import resolve


@pytest.mark.parametrize("draws", [239, 240])
def test_a_warning_comes_exactly_when_the_draws_would_hide_a_clinic_where_the_model_fails(draws):
    rows = np.arange(800)
    truth, clinic = rows % 2.0, rows // 200  # four clinics make six pairs
    log_odds = np.where(clinic == 0, -3, 3) * (2 * truth - 1) + np.random.default_rng(0).normal(size=800)
    cohort = SimpleNamespace(
        task=SimpleNamespace(kind="binary"),
        units=rows,
        subgroups=lambda _: {("clinic", str(number)): clinic == number for number in range(4)},
    )
    outcome = Outcome("dr", truth, log_odds, log_odds, rows, rows)
    (found,) = _breakdowns(cohort, outcome, resolve(ValidateSettings, {"report.draws": draws}))
    warnings = subgroup_warnings([SimpleNamespace(breakdowns=[found])], draws)
    assert found.p_values["auroc"] == pytest.approx(6 * 2 / (draws + 1))
    assert len(warnings) == (found.p_values["auroc"] > 0.0499) == (draws == 239)
    assert all("Divide 'clinic' into fewer subgroups, or --set report.draws=480." in one for one in warnings)
