"""What is checked before any command of the command line, so that a typo is refused before torch and Ray are imported.

A check goes by the argument's name, and is the call with which the command will read that argument.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from retlab.config import common, evaluation, fit, lesion_network
from retlab.config.loading import default_recipe, load_recipe, resolve
from retlab.config.section import Section
from retlab.encoders.names import is_name, is_own_code, no_such_encoder, split_options
from retlab.errors import UserError
from retlab.io import workspace

FOLDERS = ("data", "external", "eval", "masks", "reference")
FILES_OR_FOLDERS = ("photos", "labels", "map")
SETTINGS: dict[str, type[Section]] = {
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


def check_arguments(command: str, arguments: Mapping[str, Any]) -> None:
    if command == "doctor":  # it reports each fault among its checks
        return
    if command in SETTINGS:
        resolve(SETTINGS[command], arguments.get("overrides"))
    if command == "pretrain":
        load_recipe(arguments.get("recipe") or default_recipe("data" in arguments), arguments.get("overrides"))
    for name in FOLDERS:
        workspace.sources(arguments.get(name, ()))
    for name in FILES_OR_FOLDERS:
        workspace.existing(arguments.get(name, ()))
    if "model" in arguments and not _may_be_encoder(arguments["model"]):
        advice = "Give what `retlab fit` wrote, or one of an evaluation's models/."
        raise UserError(f"{workspace.source(arguments['model'])} is not a model: there is no such folder. {advice}")
    if command != "replicate":  # whose encoders are rows of the papers' tables
        for encoder in workspace.several(arguments.get("source") or arguments.get("encoder", ())):
            if not _may_be_encoder(encoder):
                raise no_such_encoder(str(split_options(encoder)[0]))


def _may_be_encoder(text: str) -> bool:
    name = str(split_options(text)[0])
    return is_name(name) or is_own_code(name) or workspace.source(name).exists()
