"""A search space, read from YAML and checked against the recipe's settings."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retlab.config.loading import Overrides, as_earlier_releases_read, load_recipe, parse_overrides, read_yaml, resolve
from retlab.config.search import Range, SearchSettings, SpaceFile
from retlab.config.settings import OPERATION, JoinedViewSettings, PretrainSettings
from retlab.errors import UserError
from retlab.io import migrations, workspace
from retlab.io.records import flatten
from retlab.io.storage import Location, PathLike
from retlab.search.journal import shown

PACKAGE = Path(__file__).parents[1]
SHIPPED = PACKAGE / "tune_spaces" if (PACKAGE / "tune_spaces").is_dir() else PACKAGE.parents[1] / "tune_spaces"
SHARED_BY_ALL_TRIALS = ("seed", "prepare.", "tracking.", "train.use_held_out", *(f"train.{n}" for n in OPERATION))
AFTER_TRAINING = ("views.join", "views.train_vit")  # a trial trains the ViT, and joins nothing
MOST_KEYS_FOR_LINES = 3  # a line's legend names all the other settings
Values = dict[str, Any]  # by dotted setting


@dataclass(frozen=True)
class Space:
    """The settings that a search varies, over a recipe."""

    name: str
    options: SearchSettings
    base: PretrainSettings
    rows: list[Values]  # the candidates of a grid
    ranges: dict[str, Range | list[Any]]  # or what TPE draws from

    @property
    def keys(self) -> list[str]:
        return list(self.ranges or self.rows[0])

    @property
    def has_lines(self) -> bool:
        """Whether figures can join the candidates that differ in one setting."""
        return bool(self.rows) and (len(self.keys) <= MOST_KEYS_FOR_LINES or self.is_ablation)

    @property
    def is_ablation(self) -> bool:
        """Whether it tries many settings, but each row changes only one or two of the recipe's."""
        most_changes = max((len(self.changes(row)) for row in self.rows), default=0)
        return len(self.keys) > MOST_KEYS_FOR_LINES and 0 < most_changes < MOST_KEYS_FOR_LINES

    @property
    def seeds(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.options.seeds)) or (self.base.seed,)

    @property
    def trials(self) -> int:
        return self.options.trials or len(self.rows) * len(self.seeds)

    def settings(self, values: Values, seed: int | None = None) -> PretrainSettings:
        return resolve(PretrainSettings, values | ({} if seed is None else {"seed": seed}), self.base.model_dump())

    def own_value(self, key: str) -> Any:
        return value_of(self.base, key)

    def changes(self, values: Values) -> Values:
        """Those that differ from the recipe's own."""
        return {key: value for key, value in values.items() if value != self.own_value(key)}

    def describe(self, values: Values) -> str:
        named = self.changes(values) if self.is_ablation else values
        return ", ".join(f"{key}={shown(value)}" for key, value in named.items()) or "the recipe as it is"

    def is_whole(self, key: str) -> bool:
        bounds = self.ranges[key]
        return isinstance(bounds, Range) and isinstance(value_of(self.settings({key: bounds.high}), key), int)

    def corners(self) -> list[Values]:
        """Every candidate of a grid, or each end and choice of each range."""
        ends = {key: [span.low, span.high] if isinstance(span, Range) else span for key, span in self.ranges.items()}
        return self.rows or [{key: value} for key, values in ends.items() for value in values]

    def corner_settings(self) -> list[PretrainSettings]:
        return [self.settings(values) for values in self.corners()]

    def decisive(self) -> dict[str, Any]:
        """What decides the trials. Their number and concurrency may change when a search is resumed."""
        ranges = {key: span.model_dump() if isinstance(span, Range) else span for key, span in self.ranges.items()}
        options = self.options.recorded({"recipe", "trials", "concurrency"})
        return {"settings": self.base.decisive(), "search": options, "rows": self.rows, "tpe": ranges}


def value_of(settings: PretrainSettings, key: str) -> Any:
    return flatten(settings.model_dump(mode="json")).get(key)


def load_space(space: PathLike, overrides: Overrides = None) -> Space:
    """Overrides under `search.` change the space's own options, and the others its recipe."""
    file, written, changes = _read(space, overrides)
    recipe = load_recipe(_recipe_of(file, written), written.set)
    return _space(file, written, resolve(PretrainSettings, {"views.train_vit": True}, recipe.model_dump()), changes)


def as_earlier_releases_loaded(space: PathLike, overrides: Overrides = None) -> Iterator[Space]:
    """What the same request has meant before, when some recipes were others and a search dropped their views."""
    file, written, changes = _read(space, migrations.earlier_space(space) | flatten(parse_overrides(overrides)))
    for recipe in as_earlier_releases_read(_recipe_of(file, written), written.set):
        with contextlib.suppress(UserError):  # it had no meaning then
            yield _space(file, written, recipe.model_copy(update={"views": JoinedViewSettings()}), changes)


def _read(space: PathLike, overrides: Overrides) -> tuple[Location, SpaceFile, Values]:
    """The file, its content with the overrides under `search.`, and the other overrides."""
    file, changes = _find(space), flatten(parse_overrides(overrides))
    own = {key: changes.pop(key) for key in list(changes) if key.startswith("search.")}
    tree = read_yaml(file, "search space", "grid: {loss.hmi_weight: [0, 0.1]}")
    if unknown := [key for key in tree if key not in SpaceFile.model_fields]:
        raise UserError(f"{file} has '{unknown[0]}'. A space holds only: {', '.join(SpaceFile.model_fields)}.")
    written = resolve(SpaceFile, own, tree)
    if bool(written.tpe) == bool(written.rows or written.grid):
        raise UserError(f"{file} must have either `tpe`, or `rows` or `grid`. See docs/search.md.")
    return file, written, changes


def _recipe_of(file: Location, written: SpaceFile) -> PathLike:
    beside = file.parent / written.search.recipe
    return beside if beside.is_file() else written.search.recipe


def _space(file: Location, written: SpaceFile, recipe: PretrainSettings, changes: Values) -> Space:
    base = resolve(PretrainSettings, changes, recipe.model_dump())
    ranges = {key: _range(key, bounds, base) for key, bounds in written.tpe.items()}
    found = Space(Path(file.name).stem, written.search, base, [] if ranges else _rows(written, base), ranges)
    _check(found, changes)
    return found


def _find(space: PathLike) -> Location:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    name = str(space).removeprefix("tune_spaces/").removesuffix(".yaml")
    if (file := workspace.source(space)).is_file():
        return file
    if name in shipped:
        return Location.of(shipped[name])
    raise UserError(f"There is no search space '{space}'. Give a YAML file, or one of: {', '.join(shipped)}.")


def _range(key: str, bounds: Any, base: PretrainSettings) -> Range | list[Any]:
    if isinstance(bounds, list) and bounds and not any(isinstance(choice, list | dict) for choice in bounds):
        return [value_of(resolve(PretrainSettings, {key: choice}, base.model_dump()), key) for choice in bounds]
    if not isinstance(bounds, Mapping) or not {"low", "high"} <= set(bounds) <= set(Range.model_fields):
        raise UserError(f"Under tpe, '{key}' takes {{low: A, high: B}}, perhaps with log: true, or a list of values.")
    try:
        return resolve(Range, bounds)
    except UserError as error:
        raise UserError(f"The range of '{key}' is wrong. {error}") from None


def _rows(written: SpaceFile, base: PretrainSettings) -> list[Values]:
    """Each row with each point of the grid, as the settings read them: `1e-3` is a number."""
    points = [dict(zip(written.grid, values, strict=True)) for values in itertools.product(*written.grid.values())]
    asked = [flatten(row) | flatten(point) for row in written.rows or [{}] for point in points]
    keys = list(dict.fromkeys(key for row in asked for key in row))
    if not keys:
        raise UserError("The space's rows change no setting.")
    resolved = (flatten(resolve(PretrainSettings, row, base.model_dump()).model_dump(mode="json")) for row in asked)
    rows = [{key: settings.get(key) for key in keys} for settings in resolved]
    return list({str(row): row for row in rows}.values())


def _check(space: Space, changes: Mapping[str, Any]) -> None:
    teaches_views = any(corner.loss.start_views_weight for corner in space.corner_settings())  # and checks each
    for key in (*changes, *space.keys):
        if key in AFTER_TRAINING or (key.startswith("views.") and not teaches_views):
            raise UserError(f"A search compares ViTs alone, which {key} doesn't change. Give it to `pretrain`.")
    options, whole_grid = space.options, len(space.rows) * len(space.seeds)
    for key in space.keys:
        if key in changes:
            raise UserError(f"This space searches {key}, so --set can't fix it. Edit a copy of the space instead.")
        if key.startswith(SHARED_BY_ALL_TRIALS):
            remedy = "Use search.seeds." if key == "seed" else "Run a search for each value, with --set."
            raise UserError(f"All trials share {key}, so it can't be searched. {remedy}")
        if options.objective == "dice" and not key.startswith("frequency."):
            raise UserError(f"Dice depends only on the settings under 'frequency', so {key} can't be searched for it.")
    if options.objective == "dice" and len(space.seeds) > 1:
        raise UserError("The filter is the same with every seed. Leave search.seeds unset.")
    if space.ranges and not options.trials:
        raise UserError("A TPE search needs a number of trials: give --trials N, or search.trials in the space.")
    if space.rows and space.trials > whole_grid:
        raise UserError(f"This grid has only {whole_grid} trials, not {space.trials}. Add to search.seeds for more.")
