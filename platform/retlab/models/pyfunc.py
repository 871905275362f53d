"""A model as `mlflow.pyfunc.load_model` gives it. MLflow calls `_load_pyfunc`, which the folder's MLmodel names."""

from __future__ import annotations

import os
from typing import Any

import pandas as pd
import torch

from retlab.encoders.encoder import BATCH_SIZES
from retlab.encoders.precision import choose_dtype
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.models.loading import load_classifier
from retlab.models.model import Model
from retlab.models.photographs import InputPhotograph
from retlab.models.predictions import columns_of, predict_batch


class PhotographModel:
    """From photographs' paths to the rows that `retlab predict` writes."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        """`model_input` is a path, a list of them, or a table with one column or with the column `path`."""
        table = pd.DataFrame([model_input] if isinstance(model_input, str | os.PathLike) else model_input)
        if "path" not in table and table.shape[1] > 1:
            raise UserError("Give the photographs' paths, as a list or as a table's column `path`.")
        paths = table["path"] if "path" in table else table.to_numpy().ravel()
        photographs = [InputPhotograph(str(path), Location.of(str(path))) for path in paths]
        dtype = choose_dtype(self.model.manifest.encoder.precision, torch.device("cpu"))
        inference, rows = self.model.encoder.inference(dtype), []
        for start in range(0, len(photographs), BATCH_SIZES["cpu"]):
            batch = photographs[start : start + BATCH_SIZES["cpu"]]
            rows += [prediction.row for prediction in predict_batch(self.model, batch, inference)]
        return pd.DataFrame(rows, columns=columns_of(self.model)).drop(columns=["heatmaps", "model"])


def _load_pyfunc(path: str) -> PhotographModel:
    return PhotographModel(load_classifier(Location.of(path)))
