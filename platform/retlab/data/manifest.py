"""A dataset's tables: the manifest, which joins what the shards say with the labels, and each grader's labels."""

from __future__ import annotations

import pyarrow as pa

from retlab.data.copies import as_signatures, copy_groups
from retlab.data.dicom import as_patients
from retlab.data.labels.reader import Labelling
from retlab.data.shards import printable

IDENTITY = ("split", "patient", "eye")


def build_manifest(described: pa.Table, labelling: Labelling) -> pa.Table:
    """`described` has a row for each readable photograph. A table's patient and eye come before a DICOM header's."""
    groups = _copy_groups(described)  # the signatures are most of the table, so they leave it before it is sorted
    described = described.drop_columns("signature").append_column("group", groups).sort_by("path")
    patients = pa.array(as_patients(described["patient"].to_pylist()), pa.string())
    described = described.set_column(described.column_names.index("patient"), "patient", patients)
    position = {printable(path): index for index, path in enumerate(labelling.paths)}
    order = [position[path] for path in described["path"].to_pylist()]
    columns = {name: described[name] for name in ("id", "path")}
    for name, all_values in labelling.columns.items():
        values = [all_values[index] for index in order]
        if name in described.column_names:
            values = [said or header for said, header in zip(values, described[name].to_pylist(), strict=True)]
        texts = [printable(value) if isinstance(value, str) else value for value in values]
        columns[name] = pa.array(texts, pa.string() if name in IDENTITY else None)
    columns["group"] = described["group"]
    return pa.table(columns | {name: described[name] for name in described.column_names if name not in columns})


def build_gradings(labelling: Labelling) -> pa.Table:
    """A row for each photograph and each of its graders."""
    names = list(dict.fromkeys(name for labels in labelling.graders.values() for name in labels))
    rows = []
    for grader, labels in labelling.graders.items():
        for index, path in enumerate(labelling.paths):
            given = {name: labels[name][index] if name in labels else None for name in names}
            if any(label is not None for label in given.values()):
                rows.append({"path": printable(path), "grader": grader} | given)
    return pa.Table.from_pylist(rows)


def _copy_groups(described: pa.Table) -> pa.Array:
    signatures = as_signatures([b"".join(shard.to_pylist()) for shard in described["signature"].chunks])
    return pa.array(copy_groups(described["fingerprint"].to_pylist(), signatures))
