"""The `preprocess.py` of an export: from a photograph's file to the network's input, without retlab.

A network notices a shift of one pixel, or another JPEG quality, so words alone can't give `predict`'s answer.
The script is therefore put together from the very code that `predict` runs.
"""

from __future__ import annotations

import inspect
import re
from typing import Any

from retlab.data import decoding, field_of_view, photographs, shards
from retlab.encoders import preprocessing
from retlab.errors import first_line
from retlab.evaluation.mask_heads import canvas
from retlab.models.manifest import Manifest, SegmenterManifest

HEADER = '''\
"""Prepares a photograph for the exported network exactly as retlab does. `preprocess` is at the end.

It needs {needs}. It reads the usual image formats, but not DICOM.
"""

from __future__ import annotations

import io
import math
from types import SimpleNamespace

JPEG_QUALITY = {quality}
PREPARE = {prepare!r}  # how the training photographs were reduced
'''
READING = """\
def read_photograph(file, long_side=None, pseudonym_key=None):
    return decode_image(file, long_side)


def open_photograph(path):
    with open(path, "rb") as file:
        if PREPARE is None:
            return read_photograph(file).image
        _, reduced, _ = reduce_photograph(file, SimpleNamespace(**PREPARE))
    return Image.open(io.BytesIO(encode_jpeg(reduced)))
"""
FOR_FEATURES = '''\
def preprocess(path):
    """A photograph's file to float32 [1, 3, size, size]."""
    fit = {fit!r}
    pixels = fit.pixels(open_photograph(path))
    normalised = (pixels / 255 - fit.mean) / fit.std
    return normalised.transpose(2, 0, 1)[None].astype(np.float32)
'''
FOR_MASKS = '''\
def placement(path):
    """Where the photograph lies on the canvas. Its method `back` takes logits to the reduced photograph's frame."""
    return {canvas!r}.place(field_mask(open_photograph(path)))


def preprocess(path):
    """A photograph's file to float32 [1, 3, height, width]."""
    return placement(path).photograph(open_photograph(path)).numpy()
'''
SHARED_CODE: tuple[Any, ...] = (first_line, decoding, field_of_view, shards.reduce_photograph, photographs.encode_jpeg)
OWN_IMPORTS = re.compile(r"(?m)^from (?:retlab\S*|__future__) import (?:\([^)]*\)|.*)\n")


def input_script(fit: preprocessing.Preprocessing, manifest: Manifest | None) -> str:
    """The script for an encoder with this preprocessing, or for the model that has this manifest."""
    module: Any
    needs, module, ending = "numpy, scipy and Pillow", preprocessing, FOR_FEATURES.format(fit=fit)
    if isinstance(manifest, SegmenterManifest):
        needs, module, ending = "numpy, scipy, Pillow and torch", canvas, FOR_MASKS.format(canvas=manifest.canvas)
    prepare = manifest.reduction.model_dump() if manifest else None
    header = HEADER.format(needs=needs, quality=photographs.JPEG_QUALITY, prepare=prepare)
    sources = [OWN_IMPORTS.sub("", inspect.getsource(code)) for code in (*SHARED_CODE, module)]
    script = "\n\n".join([header, *sources, READING, ending])
    return script.replace("= _box(crop)", "= crop.box if crop else WHOLE_FRAME")  # the canvas has a `_box` of its own
