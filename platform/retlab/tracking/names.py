"""Names and texts as MLflow takes them. It refuses a whole batch for one name such as `grade>=2`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from retlab.io.records import fingerprint

LONGEST_NAME, LONGEST_VALUE = 250, 5000  # which every kind of store takes
COMPARISONS = {">=": "_ge_", "<=": "_le_", "==": "_eq_", "!=": "_ne_", ">": "_gt_", "<": "_lt_", "=": "_eq_"}
DIGEST_LENGTH = 6


def mlflow_name(name: str) -> str:
    """Of a parameter, metric or tag. `grade>=2` is `grade_ge_2`, and other changes add a digest, so none collide."""
    for sign, word in COMPARISONS.items():
        name = name.replace(sign, word)
    parts = re.sub(r"[^\w.\- /]", "_", name).split("/")
    allowed = "/".join(part for part in parts if part not in ("", ".", "..")).lstrip(".")  # it must be a tidy path
    if allowed == name and 0 < len(name) <= LONGEST_NAME:
        return name
    return f"{allowed[: LONGEST_NAME - DIGEST_LENGTH - 1]}-{fingerprint(name)[:DIGEST_LENGTH]}"


def mlflow_text(value: object, longest: int = LONGEST_VALUE) -> str:
    """Without what a database refuses: NUL, and the stray bytes of a file name that isn't UTF-8."""
    return str(value).replace("\0", "").encode(errors="backslashreplace").decode()[:longest]


def mlflow_pairs(values: Mapping[str, object]) -> dict[str, str]:
    """Parameters or tags."""
    return {mlflow_name(name): mlflow_text(value) for name, value in values.items()}
