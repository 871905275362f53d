"""Sources of synthetic eyes that share patients, with the truth of who is who."""

import csv
import functools
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

import retlab
from retlab.data.synthetic import synthetic_eye


@functools.cache
def eye_of(patient, side):
    return synthetic_eye(7000 + 2 * patient + side, 112, lesions=10 * (patient % 2)).image


def patient_of(path):
    return int(path.split("-")[1])


@dataclass
class Source:
    """A folder of photographs, its table, and the dataset that is made of them. Odd patients are diseased."""

    folder: Path
    rows: list[dict]

    @classmethod
    def write(cls, folder, patients, sides=(0,), tested=(), size=112, spelling="MRN-{:03d}"):
        (folder / "photos").mkdir(parents=True)
        rows = []
        for patient in patients:
            for side in sides:
                name = f"eye-{patient}-{side}-of-{folder.name}.png"
                eye_of(patient, side).resize((size, size)).save(folder / "photos" / name)
                split = ("test" if patient in tested else "train") if len(tested) else ""
                rows.append({"image": name, "patient": spelling.format(patient), "split": split, "ill": patient % 2})
        return cls(folder, rows)

    @property
    def photos(self):
        return self.folder / "photos"

    def prepare(self, out=None, **options):
        with (self.folder / "labels.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, list(self.rows[0]))
            table.writeheader()
            table.writerows(self.rows)
        out = out or self.folder / self.folder.name
        return Path(retlab.prepare(self.photos, out, labels=self.folder / "labels.csv", label="ill", **options).out)


def manifest_of(dataset):
    return pq.read_table(Path(dataset) / "manifest.parquet").to_pylist()


def scored_in_study(result, role=None):
    """The paths that `fit` or `validate` scored."""
    rows = csv.DictReader(Path(result.out, "predictions.csv").read_text(encoding="utf-8-sig").splitlines())
    return [row["path"] for row in rows if row["role"] != "development" and role in (None, row["role"])]
