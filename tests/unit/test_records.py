import pytest

from retlab.config.section import Section
from retlab.io.records import Record, refined


class Before(Section):
    size: int = 1


class After(Before):
    """The same, with two settings that were added later."""

    careful: bool = True
    extra: Before = Before()


def record_of(inputs, kind="run", is_released=False):
    return Record(kind, 1, inputs | ({} if is_released else {"identity_version": 2}), {})


@pytest.mark.parametrize("is_released", [False, True])
def test_a_record_has_the_defaults_of_settings_that_came_after_it(is_released):
    record = record_of({"settings": dict(Before(size=2).recorded())}, is_released=is_released)
    assert record.changes({"settings": After(size=2).recorded()}) == {}
    assert record.changes({"settings": After(careful=False, extra={"size": 3}).recorded()}) == {
        "settings.careful": (True, False),
        "settings.extra.size": (1, 3),
        "settings.size": (2, 1),
    }


def test_an_input_that_came_after_a_record_counts_only_when_it_is_used():
    assert record_of({}).changes({"covariates": [], "name": None}) == {}
    assert record_of({}).changes({"covariates": ["age"]}) == {"covariates": (None, ["age"])}
    assert record_of({"covariates": ["age"]}).changes({"covariates": []}) == {"covariates": (["age"], [])}


def test_a_releases_record_is_compared_as_far_as_it_tells():
    first, second = "a" * 20, "b" * 20
    released = record_of({"encoders": [first, first]}, "fit", is_released=True)
    assert released.changes({"encoders": [refined(first, "more")], "scored": ["8 photographs"]}) == {}
    assert released.changes({"encoders": [first, second]})
    assert record_of({"encoders": [first]}, "fit").changes({"encoders": [refined(first, "more")]})
