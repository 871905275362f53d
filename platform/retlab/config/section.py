"""The base class of all settings, and the types of their fields."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from retlab.io.records import RecordedSettings

NAME = r"^[A-Za-z][A-Za-z0-9_-]*$"
URI_WITH_CREDENTIALS = re.compile(r"://[^/\s]*@|://[^/\s]*:\D\S*@|://\S*\?\S*=")


def _as_list(value: Any) -> Any:
    """Takes `0.1` and `0.1,0.2` as well as `[0.1, 0.2]`."""
    return value if isinstance(value, list | tuple) else [part.strip() for part in str(value).split(",")]


def _ordered(span: tuple[float, ...]) -> tuple[float, ...]:
    if len(span) != 2 or span[0] > span[1]:
        raise ValueError("give the lowest value and then the highest, as in [0.1, 0.4]")
    return span


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]
Span = Annotated[Several[Item], AfterValidator(_ordered)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Name = Annotated[str, Field(pattern=NAME)]
Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "bfloat16", "float16", "float32"]
FeaturePrecision = Literal[Precision, "int8"]  # for a network that isn't being trained


class Section(BaseModel):
    """A group of settings, which refuses unknown ones and can't be changed.

    A field's docstring is its line in docs/settings.md. A new field's default must change no result.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _holds_no_credentials(cls, value: Any) -> Any:
        if isinstance(value, str) and URI_WITH_CREDENTIALS.search(value):
            raise ValueError("settings are saved and tracked, so a URI in one can't hold credentials or options")
        return value

    def recorded(self, exclude: Any = None) -> RecordedSettings:
        """The settings for a folder's record, without those that `exclude` names in pydantic's way."""
        values = RecordedSettings(self.model_dump(mode="json", exclude=exclude))
        values.defaults = self.model_construct().model_dump(mode="json", exclude=exclude)
        values.given = self.model_dump(mode="json", exclude=exclude, exclude_unset=True)
        return values
