"""Recipes and `--set` overrides, resolved into checked settings."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from retlab.config.section import Section
from retlab.config.settings import PretrainSettings
from retlab.errors import UserError
from retlab.io import migrations, workspace
from retlab.io.records import flatten
from retlab.io.storage import Location, PathLike

RECIPES = Path(__file__).parents[1] / "recipes"
Overrides = Mapping[str, Any] | Iterable[str] | None
Meanings = Mapping[str, dict[str, Any]]  # settings that stand in for built-in recipes' own, by name
SectionT = TypeVar("SectionT", bound=Section)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def default_recipe(has_data: bool) -> str:
    return "small" if has_data else "demo-views"


def load_recipe(
    recipe: Sequence[PathLike] | PathLike, overrides: Overrides = None, meanings: Meanings | None = None
) -> PretrainSettings:
    """Of several recipes, each later one adds the settings that it lists itself, without what it extends."""
    meanings = meanings or {}
    first, *layers = map(_find_recipe, workspace.several(recipe))
    tree = _extended(_read_recipe(first, meanings), first, meanings)
    for layer in layers:
        tree = _merged(tree, {key: value for key, value in _read_recipe(layer, meanings).items() if key != "extends"})
    return resolve(PretrainSettings, overrides, tree)


def as_earlier_releases_read(recipe: Sequence[PathLike] | PathLike, overrides: Overrides) -> Iterator[PretrainSettings]:
    """What the same request has meant before, by which the runs and searches that it began are recognised."""
    for meanings in migrations.earlier_recipes():
        with contextlib.suppress(UserError):  # it had no meaning then
            yield load_recipe(recipe, overrides, meanings)


def resolve(schema: type[SectionT], overrides: Overrides, base: Mapping[str, Any] | None = None) -> SectionT:
    """Apply overrides, given as a mapping or as KEY=VALUE strings, and check the result."""
    try:
        return schema.model_validate(_merged(base or {}, parse_overrides(overrides)))
    except ValidationError as error:
        known = list(flatten(schema.model_construct().model_dump()))
        raise UserError("\n".join(_explain(problem, known) for problem in error.errors())) from None


def to_yaml(settings: Section) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False)


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    return _merged({}, values)


def changes_from_defaults(settings: Section) -> dict[str, Any]:
    defaults = flatten(type(settings)().model_dump(mode="json"))
    now = flatten(settings.model_dump(mode="json"))
    return nested({key: value for key, value in now.items() if key not in defaults or defaults[key] != value})


def read_yaml(file: Location, kind: str, example: str) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"The {kind} {file} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"The {kind} {file} must hold settings, such as '{example}'.")
    return tree


def _find_recipe(recipe: PathLike, beside: Location | None = None) -> Location:
    name = str(recipe)
    if name in recipe_names():
        return Location.of(RECIPES / f"{name}.yaml")
    for file in ([beside / name] if beside else []) + [workspace.source(recipe)]:
        if file.is_file():
            return file
    raise UserError(f"There is no recipe '{name}'. Give a YAML file, or one of: {', '.join(recipe_names())}.")


def _read_recipe(file: Location, meanings: Meanings) -> dict[str, Any]:
    for name, tree in meanings.items():
        if file == _find_recipe(name):
            return tree
    return read_yaml(file, "recipe", "train: {epochs: 10}")


def _extended(tree: dict[str, Any], file: Location, meanings: Meanings, depth: int = 0) -> dict[str, Any]:
    """`extends` names another recipe, or holds one."""
    if depth > 16:
        raise UserError(f"The recipe {file} extends itself.")
    parent, own = tree.get("extends"), {key: value for key, value in tree.items() if key != "extends"}
    if parent and not isinstance(parent, dict):
        file = _find_recipe(str(parent), file.parent)
        parent = _read_recipe(file, meanings)
    return _merged(_extended(parent, file, meanings, depth + 1) if parent else {}, own)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if overrides is None or isinstance(overrides, Mapping):
        return dict(overrides or {})
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set takes KEY=VALUE, such as train.steps=100, not '{override}'.")
        try:
            parsed[key.strip()] = yaml.safe_load(text)
        except yaml.YAMLError:
            parsed[key.strip()] = text
    return parsed


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A deep merge, in which a dotted key stands for nested ones."""
    result = dict(base)
    for dotted, value in changes.items():
        key, _, rest = str(dotted).partition(".")
        change = {rest: value} if rest else value
        if isinstance(change, Mapping) and change:
            change = _merged(result[key] if isinstance(result.get(key), Mapping) else {}, change)
        result[key] = change
    return result


def _explain(problem: Mapping[str, Any], known: list[str]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], Mapping):
            key = next(iter(flatten(problem["input"], f"{key}.")), key)
        close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, n=1)
        return f"Unknown setting '{key}'. " + (f"Did you mean '{close[0]}'?" if close else "See docs/settings.md.")
    if problem["type"] == "value_error":
        return f"{f'Setting {key}' if key else 'Settings'}: {problem['ctx']['error']}."
    return f"Setting {key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}."
