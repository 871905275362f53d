"""What an export says about its input and output: `preprocessing.json`, and the instructions on its card."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import expit

from retlab.data.photographs import JPEG_QUALITY
from retlab.data.shards import LARGE_SIDE
from retlab.encoders.encoder import Encoder
from retlab.models.model import Model
from retlab.models.segmenter import Segmenter
from retlab.stats.calibration import lowest_positive_risk

NOTICE = "For research, not for diagnosis."
CROP = "Crop it to the box around its field of view."
REDUCE = (
    "If its long side is above `prepare.long_side`, reduce it to that, bicubically. Compress it as a JPEG of "
    "`jpeg_quality` with no chroma subsampling, and decode that again, since the training photographs were stored so."
)
FITS = {
    "pad": "Resize the long side to `size`, and pad the short side with black, equally on both sides.",
    "pad-corner": "Resize the long side to `size`, and pad with black at the right or the bottom.",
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


def describe(encoder: Encoder, model: Model | None) -> dict[str, Any]:
    """What `preprocessing.json` holds."""
    prepare = model.about["prepare"] if model else None
    about = asdict(encoder.preprocessing) | _steps(prepare, FITS[encoder.preprocessing.fit], NORMALISE)
    name = model.about["encoder"]["name"] if model else encoder.name
    about |= {"encoder": name, "notice": NOTICE}
    if model is None:
        return about
    risks = lowest_positive_risk(model.thresholds / model.about["temperature"])
    thresholds = {"binary": float(risks[0]), "multilabel": np.resize(risks, len(model.task.classes)).tolist()}
    task = {"task": model.task.name, "kind": model.task.kind, "classes": model.task.classes}
    return about | task | {"threshold": thresholds.get(model.task.kind)}


def describe_segmenter(segmenter: Segmenter) -> dict[str, Any]:
    prepare = {"long_side": max(LARGE_SIDE, segmenter.about["prepare"]["long_side"]), "crop_to_field": False}
    return {
        **_steps(prepare, ONTO_CANVAS),
        "input_shape": (1, 3, *segmenter.canvas.padded),
        **asdict(segmenter.canvas),
        "encoder": segmenter.about["encoder"]["name"],
        "classes": segmenter.classes,
        "thresholds": expit(segmenter.thresholds.astype(float)).tolist(),
        "notice": NOTICE,
    }


def _steps(prepare: dict[str, Any] | None, *last: str) -> dict[str, Any]:
    """`prepare` has the settings by which the training photographs were stored. An encoder has none."""
    storing = [*[CROP] * prepare["crop_to_field"], REDUCE] if prepare else []
    steps = " ".join(["Take upright RGB.", *storing, *last, "The Python file beside this one does exactly that."])
    return {"steps": steps} | ({"prepare": prepare, "jpeg_quality": JPEG_QUALITY} if prepare else {})
