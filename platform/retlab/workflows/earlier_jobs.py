"""Jobs of earlier releases, whose records lack part of their inputs' identity. Their other files tell the rest."""

from __future__ import annotations

from typing import Any

from retlab.errors import UserError
from retlab.io.records import Record
from retlab.io.storage import Location


def refuse_newer_model(folder: Location, earlier: Record | None, model: Any) -> None:
    """A model that was made after its validation is another model, though its head may be the same."""
    made = model.about["provenance"]["created"]
    if earlier and earlier.is_from_earlier_release and made > earlier.provenance["created"]:
        raise UserError(f"{folder} validated a model that has been fitted again since. Choose another --out.")
