"""Self-contained HTML pages. Everything that a template prints is escaped."""

from __future__ import annotations

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from retlab.reports.formats import FILTERS

_templates = Environment(
    loader=PackageLoader("retlab.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update({function.__name__: function for function in FILTERS})


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def thumbnail(stored: bytes, side: int) -> str:
    """A dataset's photograph, reduced, as a data URI."""
    image, content = Image.open(io.BytesIO(stored), formats=["JPEG"]), io.BytesIO()
    image.thumbnail((side, side))
    image.save(content, "JPEG", quality=85)
    return data_uri(content.getvalue(), "jpeg")
