"""What the precision `auto` means for an encoder's features, on this cluster."""

from __future__ import annotations

import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.placement import own_device
from retlab.config.features import FeatureSettings
from retlab.config.section import Device, FeaturePrecision
from retlab.encoders.encoder import Encoder
from retlab.encoders.forward import is_timm_vit
from retlab.encoders.int8 import has_fast_int8
from retlab.encoders.joined import JOINED
from retlab.encoders.precision import cpu_has_bfloat16

VIT_S_WIDTH = 384


def plain_precision(cluster: Cluster, device: Device, precision: FeaturePrecision) -> FeaturePrecision:
    """`auto` becomes `float32` where that is what it means, so that jobs which ask for either share a cache."""
    if precision == "auto" and not cpu_has_bfloat16() and own_device(device) == "cpu" and cluster.is_local():
        return "float32"
    return precision


def quickest_precision(
    cluster: Cluster, encoder: Encoder, device: Device, precision: FeaturePrecision
) -> FeaturePrecision:
    """A CPU without bfloat16 takes int8 for a ViT-S, whose scores are known to bear it."""
    plain = plain_precision(cluster, device, precision)
    is_vit_s = is_timm_vit(encoder.backbone) and encoder.backbone.embed_dim == VIT_S_WIDTH
    if (precision, plain) == ("auto", "float32") and is_vit_s and has_fast_int8(torch.device("cpu")):
        return "int8"
    return plain


def probe_precision(cluster: Cluster, encoder: Encoder, options: FeatureSettings) -> FeaturePrecision:
    """Joined views are read as they were learnt. A plain ViT stays in floats, as it is probed during training."""
    if encoder.readout == JOINED and quickest_precision(cluster, encoder, options.device, options.precision) == "int8":
        return "int8"
    return options.precision
