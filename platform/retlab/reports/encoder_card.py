"""The README.md of a run's encoder and of an export, as a Hugging Face model card.

It may be published, so it names no path, dataset or patient.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import timm
import yaml

from retlab.config.settings import PretrainSettings
from retlab.encoders.catalogue import CATALOGUE
from retlab.encoders.names import split_options
from retlab.io import workspace
from retlab.io.storage import Location
from retlab.reports.model_card import CARD, NOTICE

HUB_LICENCES = {"Apache 2.0": "apache-2.0", "MIT": "mit", "CC BY-NC 4.0, gated": "cc-by-nc-4.0"}
TERM_TITLES = {
    "hmi": "HighFreqMI",
    "aux": "an auxiliary teacher",
    "lesions": "planted synthetic lesions",
    "start_views": "the start's joined views",
}
USE = "## Use"  # an export replaces all from this heading on
LOADING = """\
With retlab:

```python
import retlab

features = retlab.load_encoder("THIS_FOLDER").embed(["eye.jpg"])
```

With timm:

```python
import timm
from PIL import Image, ImageOps

model = timm.create_model("local-dir:THIS_FOLDER", pretrained=True).eval()  # num_classes=5 adds a fresh head
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
image = ImageOps.pad(Image.open("eye.jpg").convert("RGB"), ({size}, {size}))  # with black, as in training
features = model(transform(image)[None])
```

From a hub repository, give timm `hf-hub:OWNER/NAME`.
"""


@dataclass(frozen=True)
class Credit:
    """What may be said in public of an encoder that another was made from."""

    title: str
    licence: str = "unknown"  # in words
    hub_licence: str = "unknown"  # the hub's identifier
    repository: str | None = None


def write_encoder_card(folder: Location, settings: PretrainSettings, summary: Mapping[str, Any]) -> None:
    """`folder` is the run's `encoder`, and `summary` what its `summary.json` will hold."""
    start = _credit_of(settings.model.encoder) if settings.model.pretrained else Credit("random weights", "none")
    images = "synthetic images" if summary["synthetic"] else "fundus photographs"
    has_views = bool(summary.get("joined_views"))
    lines = [
        _front_matter(start),
        "# An encoder of fundus photographs",
        "",
        NOTICE,
        "",
        f"It was made by retlab from {summary['photographs']} {images}, without their labels.",
        "",
        "## Training",
        "",
        f"- Start: {start.title}. Licence of those weights: {start.licence}.",
        *(_vit_training(settings, summary) if summary["steps"] else ["- The ViT was left as it started."]),
        *["- Further views of each photograph are joined to the ViT. timm builds the ViT without them."] * has_views,
        "",
        "The licences of the start, of any teacher and of the photographs apply to these weights.",
        "`provenance.parquet` holds only hashes and pseudonyms, by which retlab keeps these patients out of tests.",
        "",
        USE,
        "",
        LOADING.format(size=settings.model.image_size),
    ]
    (folder / CARD).write_text("\n".join(lines))


def export_card(source: Location | None, encoder_name: str, use: str) -> str:
    """The card in the folder that is exported, with other instructions. Without one, it credits the encoder."""
    credit = _credit_of(encoder_name)
    if source and (source / CARD).is_file():
        card = re.split(rf"(?m)^(?:{USE}$|To use it: )", (source / CARD).read_bytes().decode())[0]
    else:
        card = f"# An export of {credit.title}\n\n{NOTICE}\n\nLicence of its weights: {credit.licence}.\n\n"
    front_matter = "" if card.startswith("---") else _front_matter(credit, task=None) + "\n"
    return f"{front_matter}{card}{USE}\n\n{use}"


def _credit_of(encoder: str) -> Credit:
    """`encoder` is any way of naming one."""
    name, _, path = str(split_options(encoder)[0]).partition("@")
    if entry := CATALOGUE.get(name):
        title = entry.description + ", from a local file" * bool(path)
        return Credit(title, entry.licence, HUB_LICENCES.get(entry.licence, "other"), entry.repository)
    architecture = name.removeprefix("timm:")
    if name.startswith("timm:") and not path and timm.is_model(architecture):
        config = timm.get_pretrained_cfg(architecture)
        licence = (config and config.license) or "unknown"
        hub_licence = licence if licence in (*HUB_LICENCES.values(), "unknown") else "other"
        return Credit(f"timm's `{architecture}`", licence, hub_licence, config.hf_hub_id if config else None)
    return _credit_in_card(workspace.source(name))


def _credit_in_card(folder: Location) -> Credit:
    """An earlier run passes on the licence and the base model of its own start."""
    cards = [card for card in (folder / f"encoder/{CARD}", folder / CARD) if card.is_file()]
    front_matter = cards[0].read_bytes().decode(errors="replace") if cards else ""
    fields = dict(re.findall(r"(?m)^(license|base_model): ([\w./-]+)$", front_matter))
    licence = fields.get("license", "unknown")
    return Credit("an encoder that isn't built in", licence, licence, fields.get("base_model"))


def _front_matter(start: Credit, task: str | None = "image-feature-extraction") -> str:
    fields = {
        "license": start.hub_licence,
        "base_model": start.repository,
        "pipeline_tag": task,
        "tags": ["retlab", "fundus", "ophthalmology"],
    }
    return f"---\n{yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False)}---\n"


def _vit_training(settings: PretrainSettings, summary: Mapping[str, Any]) -> list[str]:
    loss, train = settings.loss, settings.train
    terms = [f"{TERM_TITLES.get(name, name)} {term.weight:g}" for name, term in loss.terms().items() if term.weight]
    teachers = [teacher.encoder for teacher in loss.teachers.values() if teacher.weight]
    teachers += [loss.aux_encoder] * bool(loss.aux_weight)
    credits = [_credit_of(name) for name in dict.fromkeys(teachers) if split_options(name)[0] != "start"]
    muon_factor = settings.optimizer.muon_factor
    muon = f" and Muon at {muon_factor:g} times that for the blocks' matrices," if muon_factor else ""
    return [
        f"- {summary['steps']} steps of {train.batch_size} images at {settings.model.image_size} pixels, with "
        f"{settings.model.mask_ratio:.0%} of the patches masked.",
        f"- AdamW at a peak rate of {settings.optimizer.lr:g},{muon} with the seed {settings.seed}.",
        f"- The terms of the loss, with their weights: {', '.join(terms)}.",
        *(f"- Teacher: {credit.title}. Licence of those weights: {credit.licence}." for credit in credits),
    ]
