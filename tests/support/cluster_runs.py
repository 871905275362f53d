"""The short run that the cluster tests disturb."""

from retlab import tracking
from retlab.io.storage import Location
from support import digest
from support.site import BUCKET

DATA = f"{BUCKET}/dataset"
STEPS, SWITCH = 50, 20  # an epoch has 4 steps
SETTINGS = [f"train.steps={STEPS}", "train.batch_size=16", "train.checkpoint_every=10", "train.precision=float32"]


def pretrain(site, name, *changes):
    settings = [word for setting in (*SETTINGS, *changes) for word in ("--set", setting)]
    return site.submit("pretrain", "--recipe", "demo", "--data", DATA, "--out", f"{BUCKET}/{name}", *settings)


def checkpoint(name, step):
    return f"PUT /bucket/{name}/checkpoints/step-{step:09d}"


def weights(name):
    return digest(Location.of(f"{BUCKET}/{name}/encoder/model.safetensors"))


def tracked(name):
    """The one run of this name, and its losses."""
    tracker = tracking.Tracker("retlab")
    (run,) = tracker.client.search_runs([tracker.store.experiment_id("retlab")], f"run_name = '{name}'")
    points = tracker.client.get_metric_history(run.info.run_id, "loss/total")
    return run.info.status, sorted((point.step, point.value) for point in points)
