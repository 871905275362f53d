"""The kinds of synthetic lesion: the built-in ones of `lesions.yaml`, and a user's changes to them."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import Field, model_validator

from retlab.config.section import Fraction, Name, Section, Several, Span
from retlab.io import workspace


class LesionKind(Section):
    """How one kind of planted lesion looks. docs/lesions.md explains each value."""

    radius: Span[Annotated[float, Field(gt=0, le=128)]]
    contrast: Span[Annotated[float, Field(gt=0, le=1)]]
    colour: Annotated[Several[Annotated[float, Field(ge=-2, le=2)]], Field(min_length=3, max_length=3)]
    sharpness: Annotated[float, Field(ge=1, le=10)] = 2
    roughness: Fraction = 0.3
    clusters: Annotated[float, Field(ge=0, le=100)] = 2
    cluster_size: Annotated[int, Field(ge=1, le=100)] = 1
    reach: Annotated[float, Field(gt=0)] = 1.5


@functools.cache
def _built_in_lesions() -> dict[str, Any]:
    return dict(yaml.safe_load(Path(__file__).with_name("lesions.yaml").read_bytes()))


class LesionSettings(Section):
    """The synthetic lesions that are planted in photographs."""

    file: str | None = None
    """A YAML file that [changes or adds kinds of lesion](lesions.md#your-own-kinds). It is read into `kinds`."""
    kinds: dict[Name, LesionKind] = {}
    """Changes to the built-in kinds, and further kinds, as in `lesions.kinds.dot.radius=1,3`."""

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, given: Any) -> Any:
        """The file's content takes its place, so that a run records it and no worker needs the file."""
        if not isinstance(given, dict):
            return given
        layers = [given.get("kinds", {})]
        if given.get("file"):
            if not (file := workspace.source(str(given["file"]))).is_file():
                raise ValueError(f"there is no file {file}")
            try:
                layers.insert(0, yaml.safe_load(file.read_bytes()))
            except yaml.YAMLError as error:
                raise ValueError(f"{file} is not valid YAML: {error}") from None
        kinds: dict[str, Any] = {}
        for layer in layers:
            if not isinstance(layer, dict) or not all(isinstance(kind, dict) for kind in layer.values()):
                raise ValueError("give each kind's name and values, as in dot: {radius: [1, 3]}, or a lesions.file")
            kinds |= {name: (_built_in_lesions() | kinds).get(name, {}) | kind for name, kind in layer.items()}
        for name, kind in kinds.items():
            if missing := [key for key in ("radius", "contrast", "colour") if key not in kind]:
                known = ", ".join(_built_in_lesions())
                raise ValueError(f"'{name}' needs a {missing[0]}, since it is none of the built-in kinds: {known}")
        return given | {"file": None, "kinds": kinds}

    @model_validator(mode="after")
    def _plants_something(self) -> Self:
        if self.kinds and not self.planted():
            raise ValueError("every kind has zero clusters, so nothing would be planted")
        return self

    def planted(self) -> dict[str, LesionKind]:
        """The built-in kinds and the user's, in the order of their names."""
        kinds = {name: LesionKind(**kind) for name, kind in _built_in_lesions().items()} | self.kinds
        return {name: kinds[name] for name in sorted(kinds) if kinds[name].clusters}

    def decisive(self) -> dict[str, Any]:
        return {name: kind.model_dump(mode="json") for name, kind in self.planted().items()}
