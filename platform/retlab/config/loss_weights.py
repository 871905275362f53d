"""Which settings weigh a term of the loss. Dashboards call them λ."""

from __future__ import annotations

import re

from retlab.config.settings import PretrainSettings

LOSS_WEIGHT = re.compile(r"loss\.(?:(\w+)_weight|(?:teachers|custom)\.([^.]+)\.weight)")


def weighted_term(setting: str) -> str | None:
    """`hmi` for `loss.hmi_weight`, `disc` for `loss.teachers.disc.weight`, and None for a setting of another kind."""
    found = LOSS_WEIGHT.fullmatch(setting)
    return found[1] or found[2] if found else None


def terms_in_use(settings: PretrainSettings) -> list[str]:
    return [name for name, term in settings.loss.terms().items() if term.weight]
