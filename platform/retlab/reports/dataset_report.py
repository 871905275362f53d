"""A dataset's `report.html`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from retlab.data.audit import Audit
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.labels.graders import Agreement
from retlab.data.labels.value_map import Value
from retlab.data.problems import MEANINGS
from retlab.reports.pages import render, thumbnail

THUMBNAIL_SIDE = 152
SAMPLE_SIZE, MAX_GROUPS, MAX_PER_GROUP, MAX_ROWS = 12, 120, 6, 50


def dataset_report(dataset: Dataset, audit: Audit, values: Sequence[Value], agreements: Sequence[Agreement]) -> str:
    manifest, corpus = dataset.manifest, Corpus.of([dataset])

    def thumbnails(rows: Sequence[int]) -> list[dict[str, str]]:
        images = corpus.read(np.array(rows, np.int64))
        return [
            {
                "uri": thumbnail(image, THUMBNAIL_SIDE),
                "path": manifest["path"][row].as_py(),
                "split": manifest["split"][row].as_py(),
            }
            for row, image in zip(rows, images, strict=True)
        ]

    patients = manifest["patient"].to_pylist()
    label_values = [value for value in values if value.column in dataset.tasks]  # a kept column may hold names
    return render(
        "dataset.html",
        title=f"Audit of {dataset.name}",
        photographs=len(manifest),
        patients=len(set(patients) - {None}),
        visits=len({pair for pair in zip(patients, dataset.visits, strict=True) if all(pair)}),
        without_patient=manifest["patient"].null_count,
        synthetic=dataset.synthetic,
        layout=dataset.layout,
        settings=dataset.record.inputs["settings"],
        notes=dataset.record.details["notes"],
        tasks=dataset.tasks.values(),
        values=label_values,
        agreements=agreements,
        most_rows=MAX_ROWS,
        audit=audit,
        meanings=MEANINGS,
        listed={kind: [p for p in audit.problems if p.problem == kind][:MAX_ROWS] for kind in audit.problem_counts},
        sample=thumbnails(np.random.default_rng(0).permutation(len(manifest))[:SAMPLE_SIZE].tolist()),
        copies=[thumbnails(group[:MAX_PER_GROUP]) for group in audit.copies[:MAX_GROUPS]],
        blank=thumbnails(np.flatnonzero(manifest["blank"])[:SAMPLE_SIZE].tolist()),
        ungradable=thumbnails(np.flatnonzero(audit.ungradable)[: 2 * SAMPLE_SIZE].tolist()),
    )
