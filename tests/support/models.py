"""Tiny models and random batches. Run as a script, it is one rank of a two-process gradient check."""

import sys

import numpy as np
import torch

import retlab
from retlab.config.loading import load_recipe
from retlab.pretraining.model import PretrainingModel
from retlab.pretraining.objectives.catalogue import stream_stages
from retlab.pretraining.schedules import Schedule
from retlab.pretraining.start import starting_encoder
from retlab.pretraining.trainer import Trainer

AUX_WIDTH = 12
TINY = {
    "model.encoder_args": {"embed_dim": 32, "depth": 2},
    "model.image_size": 32,
    "model.critic_width": 16,
    "loss.aux_weight": 0.05,
    "loss.hmi_start": 0,
    "train.batch_size": 8,
    "train.precision": "float32",
}
REGRESSIONS = {
    "loss.aux_form": "regression",
    "loss.patch_weight": 0.05,
    "loss.blocks_weight": 0.05,
    "loss.standardise_pairs": True,
}


def tiny_vit(size=48, **arguments):
    torch.manual_seed(0)
    shape = {"patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2} | arguments
    encoder = retlab.load_encoder("timm:vit_tiny_patch16_224", image_size=size, pretrained=False, model_args=shape)
    encoder.name, encoder.preprocessing = "tiny", retlab.Preprocessing(size)
    return encoder


def build_trainer(changes=(), steps=10, recipe="demo", base=TINY):
    settings = load_recipe(recipe, base | dict(changes))
    encoder = starting_encoder(settings)
    torch.manual_seed(0)
    model = PretrainingModel(encoder.model, encoder.preprocessing, settings, {"auxiliary": AUX_WIDTH})
    return Trainer(model, Schedule(settings, steps), torch.device("cpu"))


def random_batch(seed=0, count=8, size=32, patch_size=8):
    random = np.random.default_rng(seed)
    patches = (size // patch_size) ** 2
    order, other = (torch.tensor(random.random((count, patches)).argsort(1)) for _ in range(2))
    return {
        "image": torch.tensor(random.integers(0, 256, (count, size, size, 3), np.uint8)),
        "visible": order[:, : patches // 5],
        "masked": order[:, patches // 5 :],
        "high_frequency": other[:, : patches // 4],
        "auxiliary": torch.tensor(random.normal(size=(count, AUX_WIDTH)).astype(np.float32)),
    }


def share_of(batch, part, parts):
    return {name: tensor.chunk(parts)[part] for name, tensor in batch.items()}


def augmented_and_scored(rows, settings, patch_size=8):
    stages = stream_stages(settings, patch_size)
    return stages.score(stages.augment(rows))


def gradients_in_each_phase(rank, workers):
    """For each bound, and for regressions with no decoder: frozen, thawed, and with HighFreqMI, in two passes."""
    found = {}
    phases = {"optimizer.freeze_encoder": 0.25, "loss.hmi_start": 0.5, "loss.hmi_weight": 1}
    kinds = {bound: {"loss.bound": bound} for bound in ("donsker-varadhan", "infonce")}
    kinds["regression"] = REGRESSIONS | {"loss.reconstruction_weight": 0}
    for kind, changes in kinds.items():
        trainer = build_trainer(phases | changes, steps=4)
        for step in range(4):
            passes = [share_of(random_batch(2 * step + number), rank, workers) for number in range(2)]
            trainer.compute_gradients(step, passes)
            for name, parameter in trainer.model.named_parameters():
                if parameter.grad is not None:
                    found[f"{kind} {step} {name}"] = parameter.grad.clone()
    return found


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    torch.save(gradients_in_each_phase(rank, 2), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
