"""Encoders that timm can build, and the folder format that `timm.create_model("local-dir:...")` reads."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import timm
import torch
from safetensors.torch import save
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from retlab.encoders.beside_weights import Configuration
from retlab.encoders.conversion import unprefixed
from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import embed_images, last_output, pooled, pools_cls
from retlab.encoders.joined import JOINED, JoinedNetwork
from retlab.encoders.lesion_network import LesionNetwork
from retlab.encoders.preprocessing import Preprocessing
from retlab.encoders.readout import READINGS, ReadOut
from retlab.encoders.view_files import load_views, save_views
from retlab.encoders.weights import Tensors, load_strictly, read_tensors, without
from retlab.errors import UserError, some_of
from retlab.io import workspace
from retlab.io.storage import Location

CONFIG, WEIGHTS, LESIONS = "config.json", "model.safetensors", "lesions"
CROP_MODES: dict[str, Any] = {"center": "crop", "squash": "stretch", "border": "pad"}
Built = TypeVar("Built")


@dataclass(eq=False, repr=False)
class TimmEncoder(Encoder):
    """An encoder that can be saved, since timm can build its network again."""

    architecture: str = ""
    model_args: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Location) -> None:
        """timm opens the folder as the plain network. The keys that start with `retlab_` say what else it has."""
        joined = self.model if isinstance(self.model, JoinedNetwork) else None
        fit, readout = (joined.fit, joined.whole.name) if joined else (self.preprocessing, self.readout)
        upstream = getattr(self.backbone, "pretrained_cfg", {})
        config: dict[str, Any] = {
            "architecture": self.architecture,
            "num_classes": 0,
            "num_features": self.backbone.num_features,
            "model_args": self.model_args | {"num_classes": 0},
            "pretrained_cfg": {
                "input_size": [3, fit.size, fit.size],
                "fixed_input_size": upstream.get("fixed_input_size", False),  # a CNN refuses to be told its size
                "interpolation": fit.interpolation,
                "crop_pct": fit.crop_share,
                "crop_mode": {ours: timms for timms, ours in CROP_MODES.items()}.get(fit.fit, "border"),
                "mean": fit.mean,
                "std": fit.std,
                "num_classes": 0,
                # Told which layers these are, timm adapts them to another `in_chans` or `num_classes`.
                "first_conv": upstream.get("first_conv"),
                "classifier": upstream.get("classifier"),
            },
            "retlab_preprocessing": asdict(fit),
        } | ({} if readout == "cls" else {"retlab_readout": readout})
        if joined:
            config["retlab_views"] = save_views(joined, folder)
            if joined.lesions:
                as_lesion_encoder(joined.lesions, joined.input).inheriting(self.provenance).save(folder / LESIONS)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.backbone.state_dict().items()}
        (folder / WEIGHTS).write_bytes(save(tensors))
        self.provenance.write(folder)
        (folder / CONFIG).write_json(config)

    def pool_by(self, pooling: str) -> None:
        """Make a ViT's features its [CLS] (`cls`) or the mean of its patch tokens (`mean`)."""
        vit: Any = self.backbone
        vit.global_pool = "token" if pooling == "cls" else "avg"
        has_fc_norm = not isinstance(vit.fc_norm, nn.Identity)
        self.model_args = self.model_args | {"global_pool": vit.global_pool, "fc_norm": has_fc_norm}

    def _features(self, images: Tensor) -> Any:
        vit = self.model
        if not pools_cls(vit):
            return vit(images)
        return pooled(vit, last_output(vit, embed_images(vit, images), cls_alone=True))

    def _identity(self) -> str:
        arguments = {key: value for key, value in self.model_args.items() if key != "num_classes"}
        arguments |= {} if self.readout == "cls" else {"readout": self.readout}
        if isinstance(self.model, JoinedNetwork):
            arguments[JOINED] = f"{self.model.whole.name} {self.model.extra_repr()}"
        return f"{self.architecture} {json.dumps(arguments, sort_keys=True)}"


def with_views(vit: TimmEncoder, network: JoinedNetwork) -> TimmEncoder:
    """The encoder whose network is these joined views of `vit`."""
    return replace(vit, model=network, preprocessing=network.input, origin=replace(vit.origin, loaded_as=None))


def as_lesion_encoder(network: LesionNetwork, preprocessing: Preprocessing) -> TimmEncoder:
    return TimmEncoder(LESIONS, network, preprocessing, architecture="retlab_lesion_network", model_args=network.shape)


def from_timm(name: str, source: str, pretrained: bool, size: int | None, model_args: dict[str, Any]) -> TimmEncoder:
    """Any name that `timm.create_model` takes, or `NAME@PATH` for a file of that network's weights."""
    architecture, _, path = source.partition("@")
    if path and ":" not in architecture:  # after a hub repository, @ names a revision
        return _from_file(architecture, workspace.source(path), size, model_args)
    model, args = _at_size(size, model_args, lambda args: _create(source, args, pretrained))
    config: Any = model.pretrained_cfg
    preprocessing = _preprocessing(config, size)
    if ":" in source:  # a hub or folder model carries its own arguments
        read_config = timm.models.load_model_config_from_hf if source.startswith("hf") else _folder_config
        args = read_config(source.partition(":")[2])[2] | args
    return TimmEncoder(name, model, preprocessing, architecture=config["architecture"], model_args=args)


def from_folder(name: str, folder: Location, size: int | None, model_args: dict[str, Any]) -> TimmEncoder:
    config = (folder / CONFIG).read_json()
    if "architecture" not in config:
        raise UserError(f"{folder} isn't in timm's layout. For a built-in encoder's files, use NAME@{folder}.")
    size = None if "retlab_views" in config else size  # `adapted` knows what a size means for joined views
    encoder = _from_config(name, config, read_tensors(folder), size, model_args)
    readout = config.get("retlab_readout")
    if readout and readout not in READINGS:
        raise UserError(f"{folder} has the read-out '{readout}', of a newer retlab. Upgrade to open it.")
    encoder = replace(encoder, model=ReadOut(encoder.model, readout)) if readout else encoder
    if not (views := config.get("retlab_views")):
        return encoder
    lesions: Any = from_folder(name, folder / LESIONS, None, {}).model if views["lesions"] else None
    whole: Any = encoder.model
    return with_views(encoder, load_views(views, folder, whole, encoder.preprocessing, lesions))


def from_tensors(
    name: str,
    architecture: str,
    model_args: dict[str, Any],
    tensors: Tensors | None,
    preprocessing: Preprocessing,
    antialias: bool = True,
) -> TimmEncoder:
    """Load tensors that have timm's names, or keep the random weights."""
    model = _create(architecture, model_args | {"num_classes": 0}, pretrained=False)
    if tensors is not None:
        load_strictly(model, _with_positions_resampled(model, tensors, antialias), name)
    return TimmEncoder(name, model, preprocessing, architecture=architecture, model_args=model_args)


def _from_config(
    name: str, config: dict[str, Any], tensors: Tensors, size: int | None, model_args: dict[str, Any]
) -> TimmEncoder:
    """`config` is as timm's `config.json`. Any classifier among the tensors is dropped."""
    if stored := config.get("retlab_preprocessing"):
        preprocessing = Preprocessing.from_json(stored)
    else:
        preprocessing = _preprocessing(config.get("pretrained_cfg", config), None)
    classifiers = config.get("pretrained_cfg", {}).get("classifier") or ()
    tensors = without(tensors, [f"{layer}.*" for layer in workspace.several(classifiers)])
    args = config.get("model_args", {}) | model_args
    other_size = None if size == preprocessing.size else size
    fit = replace(preprocessing, size=size or preprocessing.size)
    encoder, _ = _at_size(other_size, args, lambda args: from_tensors(name, config["architecture"], args, tensors, fit))
    return encoder


def _from_file(source: str, weights: Location, size: int | None, model_args: dict[str, Any]) -> TimmEncoder:
    """`source` is timm's name, with or without a tag. timm's own `config.json` beside the weights comes before it."""
    architecture = source.partition(".")[0]
    config = Configuration.beside(weights).network
    if config.get("architecture") != architecture:
        config = {"architecture": architecture, "pretrained_cfg": _published_config(source)}
    with torch.device("meta"):
        names = _create(architecture, config.get("model_args", {}) | model_args, pretrained=False).state_dict()
    tensors = unprefixed(read_tensors(weights), landmark=re.escape(max(names, key=len)))
    if "fc_norm.weight" in tensors and "fc_norm.weight" not in names:  # it was fine-tuned on the patches' mean
        model_args = {"global_pool": "avg", "fc_norm": True} | model_args
    return _from_config(f"timm:{source}", config, tensors, size, model_args)


def _published_config(source: str) -> dict[str, Any]:
    """Weights don't show how their images were normalised, so a name must leave no doubt of it."""
    tagged = [source] if "." in source else timm.list_pretrained(f"{source}.*") or [source]
    try:
        configs = [timm.get_pretrained_cfg(name, allow_unregistered=False) for name in (source, *tagged)]
    except RuntimeError as error:
        raise UserError(f"timm has no model '{source}'. `timm.list_pretrained()` lists them.") from error
    if len({(config.mean, config.std) for config in configs if config}) > 1:
        raise UserError(
            f"timm's {source} has weights with several means. Name those that your file began from, as in "
            f"timm:NAME.TAG@FILE, or put timm's {CONFIG} beside it: {some_of(tagged)}."
        )
    return dict(configs[0].to_dict()) if configs[0] else {}


def _at_size(
    size: int | None, model_args: dict[str, Any], build: Callable[[dict[str, Any]], Built]
) -> tuple[Built, dict[str, Any]]:
    """What was built, and with which arguments. A CNN takes any size, and refuses to be told one."""
    if size is not None:
        try:
            return build(sized := model_args | {"img_size": size}), sized
        except UserError as error:
            if "img_size" not in str(error):
                raise
    return build(model_args), dict(model_args)


def _create(source: str, model_args: dict[str, Any], pretrained: bool) -> nn.Module:
    if ":" not in source and not timm.is_model(source):
        raise UserError(f"timm has no model '{source}'. `timm.list_models()` lists them.")
    try:
        # timm stops loading strictly when it is asked for another classifier, so that is removed afterwards.
        model: Any = timm.create_model(source, pretrained=pretrained, **model_args)
    except Exception as error:  # timm and the hub client raise many kinds; a strict load names the tensors
        raise UserError(
            f"timm can't load '{source}': {str(error)[:600]}\n"
            "Check its arguments and your access to huggingface.co, or give a folder that holds its files."
        ) from error
    if model.num_classes:
        model.reset_classifier(0)
    return model  # type: ignore[no-any-return]


def _folder_config(path: str) -> Any:
    return timm.models._hub.load_model_config_from_path(path)


def _preprocessing(config: dict[str, Any], size: int | None) -> Preprocessing:
    data = timm.data.resolve_data_config(pretrained_cfg=config)
    return Preprocessing(
        size=size or data["input_size"][-1],
        fit=CROP_MODES[data["crop_mode"]],
        crop_share=data["crop_pct"],
        interpolation=data["interpolation"],
        mean=tuple(data["mean"]),
        std=tuple(data["std"]),
    )


def _with_positions_resampled(model: nn.Module, tensors: Tensors, antialias: bool) -> Tensors:
    stored = tensors.get("pos_embed")
    if not isinstance(model, VisionTransformer) or stored is None or stored.ndim != 3:
        return tensors
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    if (stored.shape[1] - prefix) ** 0.5 % 1:
        return tensors  # not a square grid: strict loading names it
    grid = list(model.patch_embed.grid_size)
    return tensors | {"pos_embed": resample_abs_pos_embed(stored, grid, num_prefix_tokens=prefix, antialias=antialias)}
