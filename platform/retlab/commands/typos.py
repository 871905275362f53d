"""Mistyped paths, names and settings, refused before a command spends seconds on importing torch and Ray."""

from __future__ import annotations

from collections.abc import Sequence

from retlab.config import common, evaluation, fit, lesion_network, section
from retlab.config.loading import Overrides, load_recipe, resolve
from retlab.encoders.names import is_name, is_own_code, no_such_encoder, split_options
from retlab.errors import UserError
from retlab.io import workspace

Given = Sequence[str] | str | None
SETTINGS: dict[str, type[section.Section]] = {
    "analyze": evaluation.AnalyzeSettings,
    "embed": evaluation.EmbedSettings,
    "evaluate": evaluation.EvaluateSettings,
    "fit": fit.FitSettings,
    "lesions": lesion_network.LesionNetworkSettings,
    "predict": evaluation.PredictSettings,
    "prepare": common.PrepareSettings,
    "similar": evaluation.SimilarSettings,
    "validate": fit.ValidateSettings,
}


def refuse_typos(
    command: str,
    overrides: Overrides = None,
    *,
    folders: Sequence[Given] = (),
    files: Sequence[Given] = (),
    encoders: Given = None,
    model: str | None = None,
    recipe: Given = None,
) -> None:
    """`files` may be folders too. Whatever passes here, the command itself checks more closely."""
    if command in SETTINGS:
        resolve(SETTINGS[command], overrides)
    if recipe:
        load_recipe(workspace.several(recipe), overrides)
    workspace.sources(_each(*folders))
    for path in _each(*files):
        if not workspace.source(path).exists():
            raise UserError(f"There is no file or folder {workspace.source(path)}.")
    for name in _each(encoders):
        if not _may_be_an_encoder(name):
            raise no_such_encoder(str(split_options(name)[0]))
    if model and not _may_be_an_encoder(model):
        raise UserError(
            f"{workspace.source(model)} is not a model: there is no such folder. "
            "Give what `retlab fit` wrote, or one of an evaluation's models/."
        )


def _each(*given: Given) -> list[str]:
    return [one for some in given for one in workspace.several(some or ())]


def _may_be_an_encoder(name: str) -> bool:
    bare = str(split_options(name)[0])
    return is_name(bare) or is_own_code(bare) or workspace.source(bare).exists()
