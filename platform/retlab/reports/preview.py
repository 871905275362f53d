"""The picture of what pre-training sees and predicts."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps

from retlab.pretraining.events import Preview
from retlab.reports.figures import image_grid, patch_mask

TITLES = ("Augmented image", "High-frequency map", "Teacher's tokens", "Student's tokens", "Reconstruction")


def preview_png(preview: Preview, synthetic: bool) -> bytes:
    rows = []
    for row, (image, magnitude) in enumerate(zip(preview.images, preview.high_frequency_maps, strict=True)):
        heat = colormaps["magma"](magnitude / max(float(np.quantile(magnitude, 0.995)), 1e-6))
        seen_patches = preview.chosen[row], preview.visible[row]
        masks = (patch_mask(patches, len(image), preview.patch_size) for patches in seen_patches)
        greyed_elsewhere = (np.where(mask, image, image // 5 + 150) for mask in masks)
        rows.append([image, heat, *greyed_elsewhere, preview.reconstructions[row]])
    return image_grid(rows, TITLES, f"Step {preview.step}" + (", synthetic images" if synthetic else ""), "png").content
