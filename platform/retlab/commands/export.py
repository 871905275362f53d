"""`retlab export`: an encoder, a model or a segmenter in timm's hub layout, or as ONNX."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from retlab.data.provenance import provenance_of_model
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.joined import JOINED
from retlab.encoders.loading import load_encoder
from retlab.encoders.names import split_options
from retlab.encoders.weights import read_tensors
from retlab.errors import UserError
from retlab.io import workspace
from retlab.io.storage import Location, PathLike
from retlab.models.export_notes import WITH_ONNX, WITH_TIMM, export_notes
from retlab.models.folders import is_model, model_folder, models_in
from retlab.models.input_script import input_script
from retlab.models.loading import load_model
from retlab.models.model import Model
from retlab.models.onnx_export import write_onnx
from retlab.models.segmenter import Segmenter
from retlab.models.timm_export import write_timm
from retlab.reports.encoder_card import export_card
from retlab.reports.model_card import CARD


@dataclass(frozen=True)
class ExportResult:
    """Where an export and its description were written."""

    out: str  # the folder that timm loads, or the ONNX file
    preprocessing: str

    def __str__(self) -> str:
        return f"Wrote {self.out}\nHow to feed it: {self.preprocessing}"


@dataclass(frozen=True)
class FileNames:
    """The names of an export's files."""

    onnx: str = "model.onnx"
    notes: str = "preprocessing.json"
    script: str = "preprocess.py"
    card: str = CARD

    @classmethod
    def beside(cls, onnx: str) -> FileNames:
        """For a folder that may hold other exports too."""
        stem = onnx.removesuffix(".onnx")
        module = "".join(letter if letter.isalnum() else "_" for letter in stem)
        return cls(onnx, f"{stem}.preprocessing.json", f"preprocess_{module}.py", f"{stem}.{CARD}")


def export(
    source: Encoder | PathLike, format: str, out: PathLike, *, encoder: Encoder | PathLike | None = None
) -> ExportResult:
    """`out` is a folder, or an `.onnx` file. `encoder` says where a model's encoder is, if it has moved."""
    if format not in ("timm", "onnx"):
        raise UserError(f"There is no format '{format}'. Give timm or onnx.")
    target = workspace.output(out)
    is_one_file = format == "onnx" and target.name.endswith(".onnx")
    folder, names = (target.parent, FileNames.beside(target.name)) if is_one_file else (target, FileNames())
    if target.is_file() or target.files() or any((folder / name).exists() for name in vars(names).values()):
        raise UserError(f"{target} or a file that goes with it exists. Choose another --out, or delete it.")

    network, model, source_folder = _open(source, encoder)
    with tempfile.TemporaryDirectory() as temporary:  # so that a failed export leaves nothing
        scratch = Location(temporary)
        if format == "onnx":
            write_onnx(network, model, Path(temporary, names.onnx))
            use = WITH_ONNX.format(script=names.script.removesuffix(".py"), file=names.onnx, notes=names.notes)
        else:
            is_joined_encoder = model is None and network.readout == JOINED
            network = write_timm(_trained_vit(network) if is_joined_encoder else network, model, scratch)
            use = WITH_TIMM
        notes = export_notes(network, model)
        (scratch / names.notes).write_json(notes)
        (scratch / names.script).write_text(input_script(network.preprocessing, model.manifest if model else None))
        (scratch / names.card).write_text(export_card(source_folder, notes["encoder"], use))
        for entry in scratch.files():
            (scratch / entry.path).copy_to(folder / entry.path)
    return ExportResult(str(folder if format == "timm" else folder / names.onnx), str(folder / names.notes))


def _open(
    source: Encoder | PathLike, moved_encoder: Encoder | PathLike | None
) -> tuple[Encoder, Model | Segmenter | None, Location | None]:
    """The encoder to export, the model over it if there is one, and the folder whose card the export takes."""
    card_folder = None
    if not isinstance(source, Encoder):
        given = workspace.source(source)
        if is_model(given) or is_model(given / "model") or models_in(given):
            folder = model_folder(given)
            model = load_model(folder, moved_encoder)
            return model.encoder.inheriting(provenance_of_model(folder)), model, folder
        folder = workspace.source(split_options(source)[0])
        card_folder = folder / "encoder" if (folder / "encoder").is_dir() else folder
        source = load_encoder(source)
    if moved_encoder is not None:
        raise UserError(f"--encoder says where a model's encoder is, and '{source.name}' is an encoder itself.")
    return source, None, card_folder


def _trained_vit(joined: Encoder) -> Encoder:
    """timm builds only the ViT of joined views, which is worth exporting if their run has changed it."""
    weights = joined.backbone.state_dict()
    start = read_tensors(joined.origin.run / "start") if joined.origin.run else weights
    if all(torch.equal(tensor.cpu(), start[name].cpu()) for name, tensor in weights.items()):
        raise UserError(
            f"timm can't build the joined views of '{joined.name}', and no run has trained its ViT, so such an "
            "export would hold nothing that was learnt. Use --format onnx."
        )
    return vit_alone(joined, "timm, which can't build the views")
