"""The settings that MLflow shows of a pre-training run, and of each run that scores its encoder."""

from __future__ import annotations

from typing import Any

from retlab.config.loading import read_yaml, resolve
from retlab.config.loss_weights import terms_in_use, weighted_term
from retlab.config.settings import PretrainSettings
from retlab.io.records import flatten, read_record
from retlab.io.storage import Location

# How the names of a term's settings begin, besides `loss.TERM_`.
SETTINGS_OF_TERM = {
    "reconstruction": ("model.decoder_", "loss.normalise_targets"),
    "hmi": ("frequency.", "loss.teacher_momentum"),
}
SETTINGS_OF_TRAINING = (
    *("augment.", "frequency.", "loss.", "optimizer.", "export."),
    *("model.mask_ratio", "model.decoder_", "model.critic_width", "train.epochs", "train.steps", "train.batch_size"),
)


def pretraining_parameters(settings: PretrainSettings, recipe: str | None = None) -> dict[str, Any]:
    """The settings that the run uses, by their dotted names.

    A term that is off has its weight, zero, and none of its other settings. A ViT that is left alone has no loss.
    """
    parameters = flatten(settings.model_dump(mode="json"))
    unused = _unused_prefixes(settings)
    used = {name for name in parameters if not name.startswith(unused) or name == "views.join"}
    summary = {"recipe": recipe} if recipe else {}
    if settings.views.train_vit:
        used |= set(filter(weighted_term, parameters))
        summary["loss_terms"] = " + ".join(terms_in_use(settings))
    return summary | {name: value for name, value in parameters.items() if name in used}


def encoder_parameters(run: Location | None) -> dict[str, Any]:
    """The recipe, loss weights and seed of the run that made an encoder. Empty for an encoder from elsewhere."""
    record = run and read_record(run)
    if not run or not record or not (run / "config.yaml").is_file():
        return {}
    settings = resolve(PretrainSettings, read_yaml(run / "config.yaml", "configuration", "seed: 0"))
    parameters = pretraining_parameters(settings, record.details.get("recipe"))
    shown = {
        name: value for name, value in parameters.items() if name in ("recipe", "loss_terms") or weighted_term(name)
    }
    return shown | {"pretraining_seed": settings.seed}


def _unused_prefixes(settings: PretrainSettings) -> tuple[str, ...]:
    unused = [] if settings.learns_views else ["views."]
    if not settings.views.train_vit:
        unused += SETTINGS_OF_TRAINING
    if settings.train.steps:
        unused.append("train.epochs")
    for name, term in settings.loss.terms().items():
        if not term.weight:
            unused += _prefixes_of_term(name, settings)
    return tuple(unused)


def _prefixes_of_term(name: str, settings: PretrainSettings) -> tuple[str, ...]:
    if name in settings.loss.custom:
        return (f"loss.custom.{name}.",)
    if name.startswith("teacher_"):
        return (f"loss.teachers.{name.removeprefix('teacher_')}.",)
    return (f"loss.{name}_", *SETTINGS_OF_TERM.get(name, ()))
