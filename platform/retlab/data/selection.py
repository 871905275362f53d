"""Which photographs pre-training may use: one of each group of copies, and nothing that is held out for testing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from retlab.data.corpus import Corpus, manifest_column
from retlab.data.dataset import Dataset
from retlab.data.people import codes_of_copies, copies_across, people_across
from retlab.data.provenance import TRAINED_ON, Provenance, describe_photographs
from retlab.data.read_plan import Indices
from retlab.io.storage import Location

SUBSET_STREAM = 2**31  # no epoch has this number, so a subset owes nothing to an epoch's order
HeldOut = tuple[Dataset, Indices]  # some rows of a dataset


@dataclass(frozen=True)
class Selection:
    """The photographs that a run trains on, and how many it leaves out."""

    corpus: Corpus
    left_out: dict[str, int]  # by reason
    table: pa.Table  # the chosen photographs' rows of `describe_photographs`

    @property
    def provenance(self) -> Provenance:
        """Of what is learnt from these photographs, without their labels."""
        return Provenance.of(self.table)

    def take(self, rows: Indices) -> Selection:
        return Selection(self.corpus.take(rows), self.left_out, self.table.take(rows))

    def share(self, fraction: float, seed: int) -> Selection:
        """A random subset. With one seed, a larger one holds every smaller one."""
        order = np.random.default_rng([seed, SUBSET_STREAM]).permutation(len(self.corpus))
        kept = np.sort(order[: max(1, round(fraction * len(order)))])
        left_out = self.left_out | {"by train.data_fraction": len(order) - len(kept)}
        return replace(self.take(kept), left_out=left_out)


def select_for_pretraining(
    datasets: Sequence[Dataset],
    use_held_out: bool = False,
    evaluated: Sequence[Dataset] = (),
    separate_patient_ids: bool = False,
    scored: Sequence[HeldOut] = (),
) -> Selection:
    """Without the validation and test splits of the `datasets` and the `evaluated` ones, or any `scored` rows."""
    splits = [rows_in(dataset, "val", "test") for dataset in (*datasets, *evaluated)]
    held_out = [] if use_held_out else [*splits, *scored]
    return select_without(datasets, held_out, separate_patient_ids)


def rows_in(dataset: Dataset, *splits: str) -> HeldOut:
    return dataset, np.flatnonzero([split in splits for split in dataset.manifest["split"].to_pylist()])


def select_without(
    datasets: Sequence[Dataset], held_out: Sequence[HeldOut], separate_patient_ids: bool = False
) -> Selection:
    """The datasets' photographs, without the `held_out` ones of any dataset, their copies and their patients'."""
    own = [dataset.folder for dataset in datasets]
    further = {dataset.folder: dataset for dataset, _ in held_out if dataset.folder not in own}
    together = [*datasets, *further.values()]
    starts = np.cumsum([0, *(len(dataset.manifest) for dataset in together)])
    start_of = dict(zip([*own, *further], starts, strict=False))
    copies = copies_across(together)
    people = people_across(together, copies, separate_patient_ids)
    held_people = [people[start_of[dataset.folder] + row] for dataset, rows in held_out for row in rows]

    everything = Corpus.of(datasets)
    is_held_out = np.isin(people[: len(everything)], held_people)
    is_blank = manifest_column(datasets, "blank") & ~is_held_out
    usable = np.flatnonzero(~is_held_out & ~is_blank)
    chosen = _largest_of_each(datasets, usable, copies)
    left_out = {
        "held out for validation or testing, with their copies and patients": int(is_held_out.sum()),
        "blank": int(is_blank.sum()),
        "copies": len(usable) - len(chosen),
    }
    codes = codes_of_copies(together, copies)
    described = [
        describe_photographs(dataset, codes[start:end])
        for dataset, start, end in zip(datasets, starts, starts[1:], strict=False)
    ]
    return Selection(everything.take(chosen), left_out, pa.concat_tables(described).take(chosen))


def selection_of_run(run: Location, datasets: Sequence[Dataset]) -> Selection | None:
    """The photographs with which a run began, which an earlier release may have chosen otherwise. None if it is new."""
    if not (run / TRAINED_ON).is_file():
        return None
    begun_with = (run / TRAINED_ON).read_table(["fingerprint"])["fingerprint"].to_pylist()
    stored = Corpus.of(datasets).fingerprint
    rows = np.flatnonzero(np.isin(stored, np.array(begun_with, np.bytes_)))
    chosen = _largest_of_each(datasets, rows, np.unique(stored, return_inverse=True)[1])
    described = pa.concat_tables(map(describe_photographs, datasets)).take(chosen)
    return Selection(Corpus.of(datasets).take(chosen), {"as when the run began": len(stored) - len(chosen)}, described)


def _largest_of_each(datasets: Sequence[Dataset], rows: Indices, copies: Indices) -> Indices:
    pixels = manifest_column(datasets, "width").astype(np.int64) * manifest_column(datasets, "height")
    largest_first = rows[np.argsort(-pixels[rows], kind="stable")]
    return np.sort(largest_first[np.unique(copies[largest_first], return_index=True)[1]])
