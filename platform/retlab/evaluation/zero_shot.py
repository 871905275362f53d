"""Prompt sets, and the zero-shot logits that they give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from retlab.config.evaluation import ZeroShotSettings
from retlab.data.labels.layouts import LAYOUTS
from retlab.data.tasks import Task
from retlab.errors import UserError, some_of
from retlab.evaluation.photographs import Features
from retlab.io import workspace
from retlab.io.storage import Location
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many

BUILT_IN = Path(__file__).parent / "prompts"
DEFAULT_TEMPLATES = ["a retinal fundus photograph of {}", "retinal fundus photograph showing {}", "fundus image of {}"]
ENSEMBLE, DESCRIPTIONS = "ensemble", "descriptions"
NO_FINDING = "a normal retina"  # what each label of a multi-label task is weighed against


class NoPrompts(Exception):
    """The message says why a task can't be done zero-shot."""


class PromptFile(BaseModel):
    """A JSON file of prompts."""

    classes: list[str] = []  # in the task's order, unless they are the task's own names
    names: dict[str, str] = {}  # or the words for each of the task's names
    templates: list[str] = DEFAULT_TEMPLATES
    dk_descriptions: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Prompts:
    """The sentences for one task."""

    words: list[str]  # for each class; for a multi-label task, NO_FINDING and then each label
    variants: dict[str, list[list[str]]]  # each template, ENSEMBLE and perhaps DESCRIPTIONS: sentences for each class


def prompts_for(task: Task, layout: str, settings: ZeroShotSettings) -> Prompts:
    if task.kind == "regression":
        raise NoPrompts("a regression has no classes to describe")
    given = settings.prompts.get(task.name) if isinstance(settings.prompts, dict) else settings.prompts
    source = workspace.source(given) if given else _built_in_file(task, layout)
    file = _read(source) if source else PromptFile()
    words = _words_for(task, file, source)
    words = [NO_FINDING, *words] if task.kind == "multilabel" else words
    variants = {template: [[template.replace("{}", word)] for word in words] for template in file.templates}
    variants[ENSEMBLE] = [[template.replace("{}", word) for template in file.templates] for word in words]
    if all(file.dk_descriptions.get(word) for word in words):
        variants[DESCRIPTIONS] = [file.dk_descriptions[word] for word in words]
    return Prompts(words, variants)


def zero_shot_logits(task: Task, images: Features, sentences: Sequence[Features], scale: float) -> Floats:
    """From projected features [N, E], and each class's embedded sentences, whose normalised mean stands for it."""
    classes = np.stack([_unit(described).mean(0) for described in sentences])
    logits = scale * _unit(images) @ _unit(classes).T
    return logits if is_one_of_many(task.kind) else logits[:, 1:] - logits[:, :1]


def _built_in_file(task: Task, layout: str) -> Location | None:
    """Only a known layout's tasks have one."""
    shipped = {path.stem: Location.of(path) for path in BUILT_IN.iterdir()} if layout in LAYOUTS else {}
    return shipped.get(f"{layout}.{task.name}", shipped.get(task.name))


def _unit(rows: Features) -> Floats:
    return np.asarray(rows.astype(np.float64) / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12))


def _read(source: Location) -> PromptFile:
    try:
        file = PromptFile.model_validate(source.read_json())
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"The prompt file {source}, at {problem['loc']}: {problem['msg']}.") from None
    if not file.templates or not all("{}" in template for template in file.templates):
        raise UserError(f"Each template in {source} needs a {{}} where the class goes.")
    return file


def _words_for(task: Task, file: PromptFile, source: Location | None) -> list[str]:
    known = {name.casefold(): name for name in file.classes} | {name.casefold(): w for name, w in file.names.items()}
    by_name = [known.get(name.casefold()) for name in task.classes]
    if all(by_name) or not file.classes:
        words = [word or name.replace("_", " ") for word, name in zip(by_name, task.classes, strict=True)]
        if not all(re.search(r"[^\W\d_]{2}", word) for word in words):
            raise NoPrompts("its classes have no names. Give a file as zero_shot.prompts")
        return words
    is_in_order = all(word in (None, listed) for word, listed in zip(by_name, file.classes, strict=False))
    if is_in_order and len(file.classes) == len(by_name):
        return file.classes
    raise UserError(
        f"{source} has the classes {some_of(file.classes)}, which don't fit those of '{task.name}': "
        f"{some_of(task.classes)}. List them in that order, or choose the task with --task."
    )
