"""The table and the page of `retlab similar`. They show photographs, their names and their labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from retlab.analysis.similar import Query
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.reports.pages import render, thumbnail

ON_THE_PAGE, SIDE = 100, 256  # queries, and the pixels of a picture
COLUMNS = ("photograph", "rank", "similarity", "path", "patient", "problem")


def similar_table(dataset: Dataset, queries: Sequence[Query]) -> list[dict[str, Any]]:
    """A label that is named as one of the table's own columns gets a word before it."""
    table = []
    for query in queries:
        empty = dict.fromkeys(COLUMNS) | {"photograph": query.path}
        if not query.nearest:
            table.append(empty | {"problem": query.problem or "the dataset has no other patient"})
        for rank, (row, similarity) in enumerate(query.nearest.items(), 1):
            found = {name: dataset.manifest[name][row].as_py() for name in ("path", "patient")}
            labels = {
                f"label {name}" if name in COLUMNS else name: value for name, value in _labels(dataset, row).items()
            }
            table.append(empty | found | {"rank": rank, "similarity": round(similarity, 6)} | labels)
    return table


def similar_report(dataset: Dataset, encoder: str, queries: Sequence[Query]) -> str:
    corpus = Corpus.of([dataset])
    return render(
        "similar.html",
        title=f"Similar photographs in {dataset.name}",
        dataset=dataset,
        encoder=encoder,
        queries=queries[:ON_THE_PAGE],
        unshown=len(queries[ON_THE_PAGE:]),
        thumbnail=lambda stored: thumbnail(stored, SIDE),
        stored=lambda row: corpus.read(np.array([row]))[0],
        labels=lambda row: _in_words(dataset, row),
    )


def _labels(dataset: Dataset, row: int) -> dict[str, Any]:
    return {name: dataset.manifest[name][row].as_py() for name in dataset.label_columns}


def _in_words(dataset: Dataset, row: int) -> str:
    """Classes by their names, and of a multi-label task the labels that it has."""
    values, said = _labels(dataset, row), {}
    listed = {column for task in dataset.tasks.values() if task.kind == "multilabel" for column in task.columns}
    for task in dataset.tasks.values():
        own = [values[column] for column in task.columns]
        if task.kind == "multilabel":
            present = ", ".join(name for name, has in zip(task.classes, own, strict=True) if has)
            said[task.name] = present or ("none" if 0 in own else None)
        elif task.columns[0] not in listed:
            said[task.name] = task.classes[task.values.index(own[0])] if own[0] in task.values else own[0]
    used = {column for task in dataset.tasks.values() for column in task.columns}
    said |= {name: value for name, value in values.items() if name not in used}
    return "; ".join(f"{name}: {value}" for name, value in said.items() if value is not None)
