"""`retlab export`: an encoder, a model or a segmenter in timm's hub layout, or as ONNX."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from retlab.io.records import read_record
from retlab.io.storage import Location, PathLike
from retlab.models.export_notes import WITH_ONNX, WITH_TIMM, describe, describe_segmenter
from retlab.models.input_script import script_for_features, script_for_masks
from retlab.models.model import Model, is_model, load_model, model_folder, models_in
from retlab.models.onnx_export import write_onnx, write_segmenter_onnx
from retlab.models.segmenter import is_segmenter, load_segmenter
from retlab.models.timm_export import fit_for_timm, write_timm
from retlab.reports.encoder_card import CARD, export_card


@dataclass(frozen=True)
class ExportResult:
    """Where an export and its description were written."""

    out: str  # the folder that timm loads, or the ONNX file
    preprocessing: str

    def __str__(self) -> str:
        return f"Wrote {self.out}\nHow to feed it: {self.preprocessing}"


@dataclass(frozen=True)
class FileNames:
    """Of an export's files."""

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


@dataclass(frozen=True)
class Instructions:
    """All that goes with an exported network."""

    notes: dict[str, Any]
    script: str
    source: Location | None  # the folder whose card it takes
    encoder_name: str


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

    with tempfile.TemporaryDirectory() as temporary:
        scratch = Location(temporary)
        instructions = _write_network(source, encoder, format, Path(temporary, names.onnx))
        use = WITH_ONNX.format(script=names.script.removesuffix(".py"), file=names.onnx, notes=names.notes)
        card = export_card(instructions.source, instructions.encoder_name, WITH_TIMM if format == "timm" else use)
        (scratch / names.notes).write_json(instructions.notes)
        (scratch / names.script).write_text(instructions.script)
        (scratch / names.card).write_text(card)
        for entry in scratch.files():
            (scratch / entry.path).copy_to(folder / entry.path)
    return ExportResult(str(folder if format == "timm" else folder / names.onnx), str(folder / names.notes))


def _write_network(
    source: Encoder | PathLike, moved_encoder: Encoder | PathLike | None, format: str, onnx: Path
) -> Instructions:
    """Writes the file `onnx`, or timm's files in its folder."""
    if not isinstance(source, Encoder):
        given = workspace.source(source)
        if is_segmenter(given):
            return _write_segmenter(given, moved_encoder, format, onnx)
        if is_model(given) or is_model(given / "model"):
            folder = model_folder(given)
            model = load_model(folder, moved_encoder)
            network = model.encoder.inheriting(provenance_of_model(folder))
            return _write_encoder(network, model, folder, format, onnx)
        if (record := read_record(given)) and record.kind == "evaluation":
            raise UserError(f"{given} is an evaluation. Give one of its models: {models_in(given)}")
    network = source if isinstance(source, Encoder) else load_encoder(source)
    if moved_encoder is not None:
        raise UserError(f"--encoder says where a model's encoder is, and '{network.name}' is an encoder itself.")
    if format == "timm" and network.readout == JOINED:
        network = _trained_vit(network)
    return _write_encoder(network, None, _encoder_folder(source), format, onnx)


def _write_encoder(
    encoder: Encoder, model: Model | None, source: Location | None, format: str, onnx: Path
) -> Instructions:
    """With the `model`'s classifier, if there is one."""
    if format == "timm":
        encoder = fit_for_timm(encoder, model)
        write_timm(encoder, model, Location.of(onnx.parent))
    else:
        write_onnx(encoder, model, onnx)
    notes = describe(encoder, model)
    script = script_for_features(encoder.preprocessing, notes.get("prepare"))
    return Instructions(notes, script, source, notes["encoder"])


def _write_segmenter(
    folder: Location, moved_encoder: Encoder | PathLike | None, format: str, onnx: Path
) -> Instructions:
    if format != "onnx":
        raise UserError("timm can't build a segmenter. Use --format onnx.")
    segmenter = load_segmenter(folder, moved_encoder)
    write_segmenter_onnx(segmenter, onnx)
    notes = describe_segmenter(segmenter)
    return Instructions(notes, script_for_masks(segmenter.canvas, notes["prepare"]), folder, notes["encoder"])


def _encoder_folder(source: Encoder | PathLike) -> Location | None:
    if isinstance(source, Encoder):
        return None
    folder = workspace.source(split_options(source)[0])
    return folder / "encoder" if (folder / "encoder").is_dir() else folder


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
