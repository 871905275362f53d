import csv

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import retlab
from retlab.data.alterations import Shift
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.io.storage import Location
from retlab.models.loading import load_model
from support.models import tiny_vit

SETTINGS = {
    "report": {"draws": 100, "vector_scaling": True, "abstention": True},
    "shift": {"kinds": "dim", "strengths": 3},
    "few_shot": {"fractions": [], "per_class": 2, "seeds": 1},
    "adapters.steps": 2,
    "finetune.epochs": 1,
    "features.precision": "float32",
}
PROTOCOLS = ["knn", "attentive", "finetune", "fundus-adapter"]


def test_every_kind_of_protocol_is_scaled_declined_and_shifted(clinic, tmp_path):
    def rows_of(file, **wanted):
        return [row for row in csv.DictReader((out / file).read_text().splitlines()) if wanted.items() <= row.items()]

    encoder, out = tiny_vit(), tmp_path / "out"
    encoder.text = retlab.TextSide(lambda sentences: np.eye(32, dtype=np.float32)[[len(s) % 32 for s in sentences]], 10)
    retlab.evaluate(encoder, clinic, out, task="finding", protocol=PROTOCOLS, overrides=SETTINGS)
    assert {row["protocol"] for row in rows_of("shift.csv")} == {*PROTOCOLS, "probe", "few-shot"}
    assert {row["protocol"]: row["other_protocol"] for row in rows_of("comparisons.csv")} == {
        name: "few-shot" if "adapter" in name else "probe" for name in PROTOCOLS
    }
    dataset = Dataset.open(Location.of(clinic))
    tested = np.flatnonzero(np.array(dataset.manifest["split"]) == "test")
    for name in ("probe", "finetune", "attentive", "fundus-adapter"):
        table = pq.read_table(out / "predictions.parquet", filters=[("protocol", "=", name)]).to_pydict()
        truth, shifted = np.ravel(table["truth"]), np.ravel(table["logits under dim 3"])
        assert not np.allclose(shifted, np.ravel(table["logits"]))
        assert float(rows_of("shift.csv", protocol=name)[0]["value"]) == pytest.approx(roc_auc_score(truth, shifted))
        values = {row["metric"]: float(row["value"] or "nan") for row in rows_of("results.csv", protocol=name)}
        assert values["vector_nll"] == pytest.approx(log_loss(truth, expit(table["vector_scaled_logits"])))
        answered = rows_of("abstention.csv", protocol=name, coverage="1.0")[0]
        assert float(answered["error"]) == pytest.approx(1 - values["accuracy"])
        if name in ("probe", "finetune"):  # the same fitted head, on the shifted pixels
            model = load_model(Location.of(out / f"models/clinic.finding.tiny.{name}.fold0".replace(".probe", "")))
            features = model.encoder.embed_stored(Corpus.of([dataset]), tested, torch.float32, Shift("dim", 3))
            np.testing.assert_allclose(model.head.logits(features)[:, 0], shifted, rtol=1e-3, atol=1e-2)
    assert "Change in AUROC under shift" in (out / "report.html").read_text()
