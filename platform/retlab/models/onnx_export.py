"""An encoder, a model or a segmenter as an ONNX file."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from retlab.encoders.encoder import Encoder
from retlab.errors import RetlabError, first_line, import_extra
from retlab.evaluation.classifier import Classifier
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter


def write_onnx(encoder: Encoder, model: Model | None, file: Path) -> None:
    """It takes a batch of any size."""
    network = _Calibrated(model) if model else encoder.model
    outputs = ["values" if model.task.kind == "regression" else "probabilities"] if model else []
    size = encoder.preprocessing.size
    _write(network, (2, 3, size, size), [*outputs, "features"], file, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def write_segmenter_onnx(segmenter: Segmenter, file: Path) -> None:
    """It takes one canvas at a time."""
    _write(nn.Sequential(segmenter, nn.Sigmoid()), (1, 3, *segmenter.canvas.padded), ["probabilities"], file)


def _write(network: nn.Module, shape: tuple[int, ...], outputs: list[str], file: Path, **options: Any) -> None:
    import_extra("onnxscript", "onnx")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                network.eval(),
                (torch.zeros(shape),),
                input_names=["images"],
                output_names=outputs,
                verbose=False,
                **options,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RetlabError(f"torch can't export this network: {first_line(error.__cause__ or error)}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)


class _Calibrated(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = Classifier(model.encoder, model.head, model.projected)
        self.kind, self.temperature = model.task.kind, model.about["temperature"]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.features(images)
        logits = (self.network.logits(features) + self.network.unlearnt) / self.temperature
        if self.kind == "binary":
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if self.kind == "regression":
            return logits, features
        return logits.sigmoid() if self.kind == "multilabel" else logits.softmax(1), features
