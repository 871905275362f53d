"""Synthetic eyes with a task of every kind."""

import csv

import retlab
from retlab.data.synthetic import synthetic_eye

WORDS = ["clear", "spotted"]


def eye(seed, diseased):
    return synthetic_eye(seed, 96, lesions=12 * diseased).image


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
