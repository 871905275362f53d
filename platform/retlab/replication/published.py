"""The figures of the RetMAE paper (Lee et al., ICLR 2026) and of the prompts-to-probes thesis, and what each one is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from retlab.evaluation.plan import FEW_SHOT, FINETUNE, PROBE, ZERO_SHOT
from retlab.replication.arms import Arm
from retlab.replication.gains import Row

PAPER_ARMS = {
    "mae": Arm("MAE", "mae"),
    "retmae": Arm("RetMAE", "paper"),
    "mae-aux": Arm("MAE, auxiliary term", "paper-aux", {"loss.hmi_weight": 0}),
    "retmae-aux": Arm("RetMAE, auxiliary term", "paper-aux"),
}
EXTERNAL, EXTERNAL_SOURCE = "aptos", "idrid"


class Figure(NamedTuple):
    dataset: str  # also its layout, and its folder's name
    task: str
    protocol: str
    metric: str
    budget: str = "1"


@dataclass(frozen=True)
class Table:
    title: str
    columns: dict[str, list[Figure]]  # a column is the mean of its figures
    rows: dict[str, tuple[float, ...]]  # by built-in encoder, or by paper arm


def _averaged(tasks: Mapping[str, tuple[str, str]], protocol: str, metric: str) -> dict[str, list[Figure]]:
    columns = {title: [Figure(*task, protocol, metric)] for title, task in tasks.items()}
    return columns | {"Average": [figures[0] for figures in columns.values()]}


FIVE = {
    "IDRiD": ("idrid", "referable_dr"),
    "RFMiD, DR": ("rfmid", "dr"),
    "RFMiD, AMD": ("rfmid", "amd"),
    "Chákṣu": ("chaksu", "glaucoma"),
    "APTOS": (EXTERNAL, "referable_dr"),
}
THREE = {
    "MESSIDOR": ("messidor", "dr_grade", "macro_f1"),
    "REFUGE": ("refuge", "glaucoma", "auroc"),
    "ODIR-200×3": ("odir", "odir200x3", "macro_f1"),
}
BUDGETS = {"5%": "0.05", "10%": "0.1", "20%": "0.2"}
OPERATING_POINT = {"Sensitivity": "sensitivity_at_specificity", "ECE": "ece", "AUCE": "auce"}

TABLES = (
    Table(
        "RetMAE, table 2: the probe's AUROC",
        _averaged(FIVE, PROBE, "auroc"),
        {
            "mae": (0.726, 0.721, 0.793, 0.371, 0.812, 0.685),
            "retfound": (0.736, 0.760, 0.784, 0.464, 0.706, 0.690),
            "retmae": (0.816, 0.848, 0.852, 0.516, 0.862, 0.779),
            "urfound": (0.836, 0.955, 0.953, 0.604, 0.927, 0.855),
            "mae-aux": (0.887, 0.949, 0.959, 0.912, 0.910, 0.923),
            "ret-clip": (0.898, 0.955, 0.962, 0.930, 0.940, 0.937),
            "retmae-aux": (0.910, 0.952, 0.980, 0.911, 0.952, 0.941),
        },
    ),
    Table(
        "RetMAE, table 3: AUROC after fine-tuning",
        _averaged(FIVE, FINETUNE, "auroc"),
        {
            "retfound": (0.856, 0.926, 0.942, 0.755, 0.902, 0.876),
            "ret-clip": (0.879, 0.947, 0.916, 0.836, 0.973, 0.910),
            "retmae-aux": (0.856, 0.956, 0.963, 0.903, 0.961, 0.928),
        },
    ),
    Table(
        "RetMAE, table 4: the loss terms, averaged over five tasks",
        {metric.upper(): _averaged(FIVE, PROBE, metric)["Average"] for metric in ("auroc", "auprc")},
        {"mae": (0.685, 0.486), "retmae": (0.779, 0.614), "mae-aux": (0.923, 0.799), "retmae-aux": (0.941, 0.849)},
    ),
    Table(
        "RetMAE, table 9: the probe's AUPRC",
        _averaged(FIVE, PROBE, "auprc"),
        {
            "mae": (0.874, 0.396, 0.191, 0.116, 0.855, 0.486),
            "retfound": (0.878, 0.515, 0.140, 0.142, 0.732, 0.481),
            "retmae": (0.916, 0.679, 0.381, 0.194, 0.899, 0.614),
            "urfound": (0.919, 0.870, 0.601, 0.243, 0.936, 0.714),
            "mae-aux": (0.949, 0.850, 0.588, 0.686, 0.921, 0.799),
            "ret-clip": (0.957, 0.900, 0.606, 0.797, 0.952, 0.842),
            "retmae-aux": (0.959, 0.857, 0.759, 0.711, 0.960, 0.849),
        },
    ),
    Table(
        "RetMAE, table 10: the probe's AUROC with several diseases",
        _averaged({"FIVES": ("fives", "diagnosis"), "RFMiD 2.0": ("rfmid2", "all_labels")}, PROBE, "auroc"),
        {"retfound": (0.837, 0.806, 0.822), "ret-clip": (0.943, 0.808, 0.876), "retmae-aux": (0.922, 0.884, 0.903)},
    ),
    Table(
        "Thesis, table 4: zero-shot, the mean over prompts (AUROC for REFUGE, else macro-F1)",
        {title: [Figure(data, task, ZERO_SHOT, metric, "0")] for title, (data, task, metric) in THREE.items()},
        {"flair": (0.735, 0.921, 0.366), "biomedclip": (0.471, 0.649, 0.709), "openclip": (0.353, 0.530, 0.399)},
    ),
    Table(
        "Thesis, table 5: few-shot (AUROC for REFUGE, else macro-F1)",
        {
            f"{title}, {share}": [Figure(data, task, FEW_SHOT, metric, budget)]
            for title, (data, task, metric) in THREE.items()
            for share, budget in BUDGETS.items()
        },
        {
            "flair": (0.647, 0.675, 0.700, 0.718, 0.843, 0.870, 0.843, 0.873, 0.900),
            "openclip": (0.611, 0.624, 0.648, 0.807, 0.853, 0.891, 0.793, 0.871, 0.878),
            "biomedclip": (0.580, 0.596, 0.613, 0.756, 0.808, 0.874, 0.857, 0.892, 0.870),
            "retfound": (0.543, 0.579, 0.619, 0.664, 0.811, 0.836, 0.650, 0.744, 0.820),
        },
    ),
    Table(
        "Thesis, table 6: REFUGE at 90% specificity (its AUROC is in table 5)",
        {
            f"{title}, {share}": [Figure("refuge", "glaucoma", FEW_SHOT, metric, budget)]
            for title, metric in OPERATING_POINT.items()
            for share, budget in BUDGETS.items()
        },
        {
            "flair": (0.289, 0.536, 0.553, 0.085, 0.086, 0.072, 0.145, 0.148, 0.166),
            "openclip": (0.436, 0.533, 0.611, 0.073, 0.079, 0.071, 0.083, 0.173, 0.173),
            "biomedclip": (0.231, 0.253, 0.564, 0.089, 0.091, 0.079, 0.132, 0.157, 0.115),
            "retfound": (0.225, 0.500, 0.550, 0.092, 0.079, 0.072, 0.118, 0.132, 0.120),
        },
    ),
)
ENCODERS = tuple(dict.fromkeys(name for table in TABLES for name in table.rows if name not in PAPER_ARMS))


def figures_of(encoder: str) -> list[Figure]:
    own = (table for table in TABLES if encoder in table.rows)
    return list(dict.fromkeys(figure for table in own for figures in table.columns.values() for figure in figures))


def side_by_side(measured: Mapping[str, Mapping[Figure, float]]) -> Iterator[Row]:
    """A row for each published figure. retlab's is None unless every part of it was measured."""
    for table in TABLES:
        for encoder, published in table.rows.items():
            for (column, figures), theirs in zip(table.columns.items(), published, strict=True):
                known = measured.get(encoder, {})
                ours = fmean(known[figure] for figure in figures) if all(f in known for f in figures) else None
                yield {"table": table.title, "encoder": encoder, "column": column, "published": theirs, "retlab": ours}
