"""Jobs of earlier releases, whose records lack part of their inputs' identity. Their other files tell the rest."""

from __future__ import annotations

from collections.abc import Sequence

from retlab.data.dataset import Dataset
from retlab.errors import UserError
from retlab.io.records import Record
from retlab.io.storage import Location
from retlab.models.model import ABOUT, Model


def refuse_other_classes(folder: Location, earlier: Record | None, datasets: Sequence[Dataset]) -> None:
    """The job's models must have the classes, and so the positive one, that their dataset has now."""
    if earlier is None or not earlier.is_from_earlier_release:
        return
    models = [folder / "model", *(folder / "models" / name for name in (folder / "models").names())]
    tasks = {(dataset.name, name): task for dataset in reversed(datasets) for name, task in dataset.tasks.items()}
    for about in ((model / ABOUT).read_json() for model in models if (model / ABOUT).is_file()):
        stored = about.get("task", {})  # a segmenter has none
        task = tasks.get((about["dataset"], stored.get("name")))
        if task and task.kind == "binary" and list(task.classes) == stored["classes"][::-1]:
            raise UserError(
                f"{folder} was made differently: the positive class of {task.name} was {stored['classes'][1]} there, "
                f"and is {task.classes[1]} now. Choose another --out."
            )


def refuse_newer_model(folder: Location, earlier: Record | None, model: Model) -> None:
    """A model that was made after its validation is another model, though its head may be the same."""
    made = model.about["provenance"]["created"]
    if earlier and earlier.is_from_earlier_release and made > earlier.provenance["created"]:
        raise UserError(f"{folder} validated a model that has been fitted again since. Choose another --out.")
