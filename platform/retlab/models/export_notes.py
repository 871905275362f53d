"""What an export says about its input and output: `preprocessing.json`, and the instructions on its card."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from scipy.special import expit

from retlab.data.photographs import JPEG_QUALITY
from retlab.encoders.encoder import Encoder
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter

NOTICE = "For research, not for diagnosis."
CROP = "Crop it to the box around its field of view."
REDUCE = (
    "If its long side is above `prepare.long_side`, reduce it to that, bicubically. Compress it as a JPEG of "
    "`jpeg_quality` with no chroma subsampling, and decode that again, since the training photographs were stored so."
)
FITS = {
    "pad": "Resize the long side to `size`, and pad the short side with black, equally on both sides.",
    "pad-corner": "Resize the long side to `size`, and pad with black at the right or the bottom.",
    "field": "Cut out the field of view, on black. Resize its long side to `size`, and pad the short side with black.",
    "crop": "Resize the short side to `size / crop_share`, and cut out the centre.",
    "stretch": "Resize both sides to `size / crop_share`, and cut out the centre.",
}
NORMALISE = "Divide by 255, subtract `mean` and divide by `std`. The input is float32 [N, 3, size, size]."
ONTO_CANVAS = (
    "Make everything outside the field of view black, and crop to the field. Scale it, keeping its shape, to fit "
    "`width` x `height`. Pad it with black at the right and the bottom to `input_shape`, and divide by 255. The "
    "output has each class's probability at each pixel. A mask is where that reaches the class's threshold."
)
WITH_ONNX = """\
```python
import onnxruntime
from {script} import preprocess

outputs = onnxruntime.InferenceSession("{file}").run(None, {{"images": preprocess("eye.jpg")}})
```

`{notes}` describes the input and the outputs.
"""
WITH_TIMM = """\
```python
import timm
import torch
from preprocess import preprocess

model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()  # num_classes=5 adds a fresh head
outputs = model(torch.from_numpy(preprocess("eye.jpg")))
```

An encoder gives features. A model gives calibrated logits: apply a softmax, or a sigmoid for several labels.
`preprocess` gives retlab's answer exactly. timm's own transform comes close, but it rounds and compresses differently.
Take the mean and the standard deviation from `preprocessing.json` or from timm: they need not be ImageNet's.
"""


def export_notes(encoder: Encoder, model: Model | Segmenter | None) -> dict[str, Any]:
    """What `preprocessing.json` holds."""
    steps = ["Take upright RGB."]
    notes: dict[str, Any] = {"encoder": model.manifest.encoder.name if model else encoder.name, "notice": NOTICE}
    if model:
        reduction = model.manifest.reduction
        steps += [CROP, REDUCE] if reduction.crop_to_field else [REDUCE]
        notes |= {"prepare": reduction.model_dump(), "jpeg_quality": JPEG_QUALITY}

    if isinstance(model, Segmenter):
        canvas, thresholds = model.manifest.canvas, expit(model.manifest.thresholds).tolist()
        steps += [ONTO_CANVAS]
        notes |= asdict(canvas) | {"input_shape": (1, 3, *canvas.padded)}
        notes |= {"classes": model.manifest.classes, "thresholds": thresholds}
    else:
        steps += [FITS[encoder.preprocessing.fit], NORMALISE]
        notes |= asdict(encoder.preprocessing)

    if isinstance(model, Model):
        task, risks = model.task, model.risk_thresholds
        threshold = risks[0] if task.kind == "binary" else risks or None
        notes |= {"task": task.name, "kind": task.kind, "classes": model.manifest.classes, "threshold": threshold}
    return {"steps": " ".join([*steps, "The Python file beside this one does exactly that."])} | notes
