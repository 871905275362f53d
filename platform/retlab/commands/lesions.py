"""`retlab lesions`: train the lesion network on synthetic lesions, planted in unlabelled photographs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retlab.cluster.connection import Cluster
from retlab.config.lesion_network import LesionNetworkSettings
from retlab.config.loading import Overrides, resolve, to_yaml
from retlab.data.lesions import SHEET, contact_sheet
from retlab.data.provenance import Provenance, record_training
from retlab.data.selection import Selection, select_for_pretraining
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.records import existing_record, fingerprint
from retlab.io.storage import PathLike
from retlab.reports.terminal import say
from retlab.workflows.datasets import open_data
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.lesion_network import recent_loss, train_lesion_network


@dataclass(frozen=True)
class LesionsResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    steps: int
    photographs: int
    kinds: list[str]  # in the order of the network's maps
    loss: float  # the mean of the last steps

    def __str__(self) -> str:
        return (
            f"Trained {self.steps} steps on {self.photographs} photographs, to find: {', '.join(self.kinds)}.\n"
            f"Encoder: {self.out}\n"
            f"Picture: {self.out}/{SHEET}\n"
            "It learnt from synthetic lesions alone. Whether it finds real ones is unknown: `retlab evaluate` tells.\n"
            "retlab is for research, not for diagnosis."
        )


def lesions(data: Sequence[PathLike] | PathLike, out: PathLike, *, overrides: Overrides = None) -> LesionsResult:
    """Train the lesion network. The same call again returns at once if it has finished, and otherwise starts over."""
    settings, sources = resolve(LesionNetworkSettings, overrides), workspace.sources(data)
    folder = workspace.output(out, outside=sources)
    recorded = settings.recorded({"cluster", "device"})
    recorded["lesions"] = settings.lesions.decisive()
    inputs: dict[str, Any] = {"settings": recorded}
    earlier = existing_record(folder, "run", inputs)
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        selection = (
            select_for_pretraining(datasets, separate_patient_ids=settings.separate_patient_ids) if datasets else None
        )
        if selection is None or not len(selection.corpus):
            raise UserError("There is nothing to train on. Add photographs that are neither blank nor held out.")
        inputs["data"] = fingerprint([dataset.contents for dataset in datasets])
        summary = run_job(folder, "run", inputs, functools.partial(_train, cluster, selection, settings))
    return LesionsResult(str(folder), **summary)


def _train(cluster: Cluster, selection: Selection, settings: LesionNetworkSettings, job: Job) -> Summary:
    folder, corpus, kinds = job.folder, selection.corpus, settings.lesions.planted()
    (folder / "config.yaml").write_text(to_yaml(settings))
    provenance = record_training(folder, selection.table, Provenance())
    provenance.write(folder)
    (folder / SHEET).write_bytes(contact_sheet(corpus, settings.network.image_size, kinds))
    say(f"{folder / SHEET} shows the lesions that are planted.")
    encoder, losses = train_lesion_network(cluster, corpus, settings)
    encoder.inheriting(provenance).save(folder / "encoder")
    return {"steps": len(losses), "photographs": len(corpus), "kinds": list(kinds), "loss": recent_loss(losses)}
