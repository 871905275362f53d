"""Giving an encoder another size, pooling or read-out. No request is passed over in silence."""

from __future__ import annotations

import copy
import warnings
from dataclasses import replace
from typing import Any

from timm.layers import SelectAdaptivePool2d
from torch import nn

from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import is_timm_vit, is_vit, pools_cls
from retlab.encoders.joined import JOINED, JoinedNetwork
from retlab.encoders.readout import READINGS, ReadOut
from retlab.encoders.timm_models import TimmEncoder
from retlab.errors import UserError, first_line


def adapted(
    encoder: Encoder, image_size: int | None = None, pooling: str | None = None, readout: str | None = None
) -> Encoder:
    """What isn't asked for stays the encoder's own. `encoder` itself is left as it is."""
    if isinstance(encoder.model, JoinedNetwork):
        if readout == JOINED:  # as a model records it, with the size of the whole input
            return replace(encoder)
        if readout is None:
            return _adapted_views(encoder, encoder.model, image_size, pooling)
        encoder = vit_alone(encoder)
    readout = readout or encoder.readout
    encoder = replace(encoder, model=encoder.backbone)
    if image_size not in (None, encoder.preprocessing.size):
        encoder = _resized(encoder, image_size)
    if pooling:
        encoder = _pooled(encoder, pooling)
    if readout not in READINGS:
        return encoder
    if not is_vit(encoder.model):
        raise _refusal(encoder, f"has no ViT's blocks for the read-out '{readout}'", "readout=cls")
    return replace(encoder, model=ReadOut(encoder.model, readout))


def vit_alone(encoder: Encoder, purpose: str = "") -> Encoder:
    """Of joined views, the plain ViT, with a warning if that is for a `purpose`. Any other encoder is returned."""
    if not isinstance(encoder.model, JoinedNetwork):
        return encoder
    if purpose:
        warnings.warn(f"'{encoder.name}' joins several views. For {purpose}, its ViT is used alone.", stacklevel=2)
    return replace(encoder, model=encoder.backbone, preprocessing=encoder.model.fit)


def has_settable_pooling(encoder: Encoder) -> bool:
    return isinstance(encoder, TimmEncoder) and is_timm_vit(encoder.backbone)


def _adapted_views(encoder: Encoder, views: JoinedNetwork, image_size: int | None, pooling: str | None) -> Encoder:
    """All the views stay. A size is that at which the ViT reads them."""
    if pooling and pooling != _own_pooling(encoder.backbone):
        raise UserError(
            f"'{encoder.name}' joins several views, which have their own pooling. "
            "For its ViT alone, write ,readout=cls after its name."
        )
    if image_size in (None, views.fit.size):
        return replace(encoder)

    whole = adapted(replace(encoder, model=views.whole, preprocessing=views.fit), image_size)
    network = views.changed(whole=whole.model, fit=whole.preprocessing)
    return replace(whole, model=network, preprocessing=encoder.preprocessing)


def _resized(encoder: Encoder, size: Any) -> Encoder:
    model: Any = encoder.model
    resized = replace(encoder, preprocessing=replace(encoder.preprocessing, size=size))
    try:
        if is_timm_vit(model):
            model = copy.deepcopy(model)
            model.set_input_size(img_size=(size, size))
            resized = replace(resized, model=model)
            if isinstance(resized, TimmEncoder):
                resized.model_args = resized.model_args | {"img_size": size}
        resized.width  # noqa: B018  # a trial run
    except (RuntimeError, AssertionError, ValueError) as error:
        own = f"image_size={encoder.preprocessing.size}"
        raise _refusal(encoder, f"can't take images of {size} pixels ({first_line(error)})", own) from error
    return resized


def _pooled(encoder: Encoder, pooling: str) -> Encoder:
    vit: Any = encoder.model
    if has_settable_pooling(encoder) and vit.attn_pool is None and (pooling == "mean" or vit.has_class_token):
        encoder = replace(encoder, model=copy.copy(vit))  # it shares the weights
        encoder.pool_by(pooling)  # type: ignore[attr-defined]
        return encoder
    if pooling != (own := _own_pooling(vit)):
        if has_settable_pooling(encoder):
            raise _refusal(encoder, f"can't be pooled by {pooling}", own and f"pooling={own}")
        # One setting serves all of a command's encoders, and a CNN may be among them.
        warnings.warn(f"'{encoder.name}' can't be pooled by {pooling}, and keeps its own pooling.", stacklevel=2)
    return encoder


def _own_pooling(model: nn.Module) -> str | None:
    if pools_cls(model):
        return "cls"
    pools = [module for module in model.modules() if isinstance(module, nn.AdaptiveAvgPool2d | SelectAdaptivePool2d)]
    kinds = (getattr(model, "global_pool", None), getattr(model, "pool_type", None))
    return "mean" if "avg" in kinds or (pools and isinstance(pools[-1], nn.AdaptiveAvgPool2d)) else None


def _refusal(encoder: Encoder, fault: str, own: str | None) -> UserError:
    remedy = f" To leave it as it is among other encoders, write ,{own} after its name." if own else ""
    return UserError(f"'{encoder.name}' {fault}.{remedy}")
