"""Finding the folder of a pre-training run, and the settings with which it goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from retlab.config.loading import Overrides, as_earlier_releases_read, load_recipe
from retlab.config.settings import PretrainSettings
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.records import fingerprint, read_record
from retlab.io.storage import Location, PathLike
from retlab.reports.terminal import say


@dataclass(frozen=True)
class RunRequest:
    """What a user asked of `pretrain`. `sources` are its --data and then its --eval."""

    recipes: Sequence[PathLike]
    overrides: Overrides
    sources: Sequence[Location]
    out: PathLike | None

    @property
    def recipe_name(self) -> str:
        return Path(str(self.recipes[0])).stem

    def find_run(self) -> tuple[Location, PretrainSettings]:
        """The run that the same request began, even when its recipe meant something else. Otherwise a new one."""
        today = load_recipe(self.recipes, self.overrides)
        if folder := self._begun_with(today):
            return folder, today
        for former in as_earlier_releases_read(self.recipes, self.overrides):
            if folder := self._begun_with(former):
                say(f"This run began under an earlier '{self.recipe_name}', and keeps it. Another --out gets today's.")
                return folder, former
        return self._folder(today.decisive()), today

    def _folder(self, recorded: dict[str, Any]) -> Location:
        """Without --out, it is named after a digest of the recorded settings and the sources."""
        digest = fingerprint([{"settings": recorded}, [str(source) for source in self.sources]])
        default = workspace.runs_folder() / f"{self.recipe_name}-{digest[:6]}"
        return workspace.output(self.out or default, outside=self.sources)

    def _begun_with(self, settings: PretrainSettings) -> Location | None:
        """Each new setting changes that digest, so a run is looked for by its record, and not by today's name."""
        runs, decisive = workspace.runs_folder(), settings.decisive()
        if self.out:
            folders = [self._folder(decisive)]
        else:
            folders = [runs / name for name in runs.names() if name[:-7] == self.recipe_name]
        for folder in folders:
            try:
                record = read_record(folder)
            except UserError:  # a neighbour's damaged record mustn't stop this run
                continue
            if record and record.kind == "run" and not record.changes({"settings": decisive}):
                has_same_sources = folder == self._folder(record.inputs["settings"])
                if has_same_sources:
                    return folder
        return None
