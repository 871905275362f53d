"""An encoder, a model or a segmenter as an ONNX file."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from retlab.encoders.encoder import Encoder
from retlab.errors import RetlabError, first_line, import_extra
from retlab.evaluation.classifier import Classifier
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter


def write_onnx(encoder: Encoder, model: Model | Segmenter | None, file: Path) -> None:
    """A segmenter takes one canvas at a time. An encoder and a classifier take a batch of any size."""
    size = encoder.preprocessing.size
    network, outputs = encoder.model, ["features"]
    example, any_batch = torch.zeros(2, 3, size, size), ({0: torch.export.Dim.DYNAMIC},)
    if isinstance(model, Model):
        network = CalibratedClassifier(model)
        outputs = ["values" if model.task.kind == "regression" else "probabilities", "features"]
    elif isinstance(model, Segmenter):
        network, outputs = nn.Sequential(model.network, nn.Sigmoid()), ["probabilities"]
        example = torch.zeros(1, 3, *model.manifest.canvas.padded)

    import_extra("onnxscript", "onnx")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                network.eval(),
                (example,),
                input_names=["images"],
                output_names=outputs,
                dynamic_shapes=None if isinstance(model, Segmenter) else any_batch,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RetlabError(f"torch can't export this network: {first_line(error.__cause__ or error)}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file)


class CalibratedClassifier(nn.Module):
    """From normalised images to a model's probabilities, or a regression's values, and to the features."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = Classifier(model.encoder, model.head, model.projected)
        self.kind, self.temperature = model.task.kind, model.manifest.temperature

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.network.features(images)
        logits = (self.network.logits(features) + self.network.unlearnt) / self.temperature
        if self.kind == "binary":
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if self.kind == "regression":
            return logits, features
        return logits.sigmoid() if self.kind == "multilabel" else logits.softmax(1), features
