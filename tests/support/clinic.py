"""Synthetic eyes with a task of every kind."""

import csv
from types import SimpleNamespace

import numpy as np

import retlab
from retlab.clinical.cohorts import EXTERNAL, ScoredCohort, labels_in
from retlab.data.synthetic import synthetic_eye
from retlab.evaluation.task_rules import find_task

WORDS = ["clear", "spotted"]


def eye(seed, diseased):
    return synthetic_eye(seed, 96, lesions=12 * diseased).image


def scored(dataset, task, log_odds):
    """All of a dataset, with made-up answers that are called at even odds."""
    task, rows = find_task(dataset, task)[0], np.arange(len(log_odds))
    labels, quality = labels_in(dataset, task, []), [SimpleNamespace(ungradable=False)] * len(rows)
    return ScoredCohort(dataset.name, EXTERNAL, dataset, task, labels, rows, log_odds[:, None], np.zeros(1), quality)


def labelled_dataset(folder, first_seed, count, official):
    (folder / "photos").mkdir()
    rows = [["image", "patient", "split", "finding", "grade", "size", "tags", "site"]]
    for index in range(count):
        diseased = index // 2 % 2
        eye(first_seed + index, diseased).save(folder / f"photos/SECRET{index}.png")
        split = ["train", "test"][index >= 80] if official else ""
        tags = ["spots"] * diseased + ["odd"] * (index % 2) + ["rare"] * (index == 0)
        grade = diseased * (1 + index // 4 % 2)
        rows.append(
            [
                f"SECRET{index}",
                f"SECRET{first_seed + index // 2}",
                split,
                WORDS[diseased],
                grade,
                diseased + index / 997,
                tags,
                ["<i>", "$\\x$"][index // 8 % 2],
            ]
        )
    with (folder / "labels.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    options = {"labels": folder / "labels.csv", "label": ["finding", "grade", "size", "tags"], "keep": "site"}
    return retlab.prepare(folder / "photos", folder / ("clinic" if official else "elsewhere"), **options).out
