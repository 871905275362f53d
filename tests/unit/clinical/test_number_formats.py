import math

import pytest

from retlab.reports import formats


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (formats.number(0.81249), "0.812"),
        (formats.number(None, undefined=""), ""),
        (formats.thousands(10_000), "10,000"),
        (formats.percent(0.8125, ".2f"), "81.25%"),
        (formats.percent(0.9, "g"), "90%"),
        (formats.p_value(0.01234), "0.012"),
        (formats.p_value(math.nan), "not tested"),
        (formats.with_interval(0.02, -0.01, 0.05, "+.2f"), "+0.02 (-0.01 to +0.05)"),
        (formats.with_interval(0.8, math.nan, math.nan), "0.800 (too few cases)"),
        (formats.with_interval(math.nan, None, None), "undefined"),
        (formats.percent_with_interval(0.8, 0.75, 0.87), "80.0% (75.0 to 87.0%)"),
    ],
)
def test_a_number_is_written_for_people(written, expected):
    assert written == expected
