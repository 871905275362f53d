"""`retlab doctor`: would this run work here, how long would it take, and in how much memory?"""

from __future__ import annotations

import os
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import psutil
import torch

from retlab import tracking
from retlab.cluster.connection import Cluster
from retlab.cluster.reservations import ask_other_nodes
from retlab.cluster.resources import LEAST_DATA_TASKS_PER_GPU, plan_training
from retlab.cluster.shared_storage import require_shared
from retlab.config.loading import Overrides, default_recipe, load_recipe
from retlab.config.settings import PretrainSettings
from retlab.data.corpus import Corpus
from retlab.encoders.precision import choose_dtype
from retlab.errors import RetlabError, UserError, first_line
from retlab.io import workspace
from retlab.io.records import package_versions
from retlab.io.storage import PARTIAL_SUFFIX, Location, PathLike
from retlab.pretraining.length import run_length
from retlab.pretraining.memory import GIB, fitting_accumulation, weigh
from retlab.pretraining.objectives.catalogue import load_teachers
from retlab.pretraining.sample import check_objectives
from retlab.pretraining.start import starting_encoder
from retlab.reports.terminal import say
from retlab.tracking.sqlite_store import backup_folder
from retlab.workflows.hardware import await_hardware, memory_on_gpu, roughly, speed_on
from retlab.workflows.run_sources import open_sources, select_photographs

ASSUMED_PHOTOGRAPHS = 10_000


class Doubtful(RetlabError):
    """A run would work, but perhaps not as its user expects."""


@dataclass(frozen=True)
class Check:
    """One finding. Unless it is `ok`, its message has the remedy."""

    name: str
    state: Literal["ok", "warning", "FAILED"]
    message: str

    def __str__(self) -> str:
        return f"{self.state:<8} {self.name:<12} " + self.message.replace("\n", "\n" + " " * 22)


@dataclass
class DoctorResult:
    """Each check, and the estimates where the checks got that far."""

    checks: list[Check] = field(default_factory=list)
    seconds: float | None = None  # of the whole run's training
    memory_gib: float | None = None  # of each worker

    @property
    def passed(self) -> bool:
        return all(check.state != "FAILED" for check in self.checks)

    def __str__(self) -> str:
        verdict = "This run should work here." if self.passed else "Mend what failed, and run `retlab doctor` again."
        return "\n".join([*map(str, self.checks), verdict])


def doctor(
    recipe: Sequence[PathLike] | PathLike | None = None,
    data: Sequence[PathLike] | PathLike = (),
    out: PathLike | None = None,
    *,
    overrides: Overrides = None,
) -> DoctorResult:
    """Check what `pretrain` would need with these arguments. On a cluster, it starts at most one worker's node."""
    settings = load_recipe(workspace.several(recipe or default_recipe(has_data=True)), overrides)
    with Cluster(settings=settings.cluster) as cluster:
        return _Examination(cluster, settings, workspace.several(data), out).run()


class _Examination:
    """Each method is a check, and may rest on those that `run` calls before it."""

    def __init__(self, cluster: Cluster, settings: PretrainSettings, data: Sequence[PathLike], out: Any) -> None:
        self.cluster, self.settings, self.sources = cluster, settings, data
        self.out = workspace.output(out) if out else workspace.runs_folder()
        self.result = DoctorResult()
        self.corpus: Corpus | None = None

    def run(self) -> DoctorResult:
        cluster, folders = self.cluster, [self.out, workspace.cache_folder()]
        self.check("system", _check_system)
        self.check("MLflow", lambda: _check_tracking(cluster, self.settings.tracking.experiment))
        self.check("credentials", lambda: _check_credentials(cluster))
        can_write = self.check("storage", lambda: _check_writable(folders))
        has_weights = self.check("weights", self.weights)
        if self.check("resources", self.resources) and self.check("driver", self.driver):
            nodes_agree = self.check("versions", lambda: _check_versions(cluster))
            if can_write and self.check("sharing", lambda: self.sharing(folders)) and self.sources:
                self.check("data", self.data)
            if has_weights and nodes_agree and can_write and self.check("memory", self.memory):
                self.check("speed", self.speed)
        return self.result

    def check(self, name: str, check: Callable[[], str]) -> bool:
        say(f"Checking: {name}.")
        try:
            self.result.checks.append(Check(name, "ok", check()))
        except RetlabError as error:
            self.result.checks.append(Check(name, "warning" if isinstance(error, Doubtful) else "FAILED", str(error)))
        return self.result.checks[-1].state != "FAILED"

    def weights(self) -> str:
        self.start = starting_encoder(self.settings)
        self.teachers = load_teachers(self.settings, self.start)
        check_objectives(self.settings, self.start, self.teachers)
        names = dict.fromkeys(encoder.name for encoder in (self.start, *self.teachers.values()))
        return f"Loaded {', '.join(names)}."

    def resources(self) -> str:
        capacity = self.cluster.capacity_for(self.settings.train.device)
        self.plan = plan = plan_training(self.settings.train, capacity)
        if plan.use_gpu and plan.data_tasks < LEAST_DATA_TASKS_PER_GPU and not self.settings.train.views_on_device:
            raise Doubtful(
                f"It would train on {plan}, but with too few CPUs to decode for them: {plan.data_tasks} for each. "
                "Add CPUs, or --set train.views_on_device=true."
            )
        return f"It would train on {plan}. There are {capacity}."

    def driver(self) -> str:
        self.hardware = await_hardware(self.cluster, replace(self.plan, workers=1), self.settings)
        return f"One worker came up, on {self.hardware.description}."

    def sharing(self, folders: list[Location]) -> str:
        require_shared(self.cluster, writes=folders)
        return "Every node reaches that storage."

    def data(self) -> str:
        datasets, _ = open_sources(self.cluster, workspace.sources(self.sources), [], self.settings, None)
        self.corpus = select_photographs(datasets, self.settings).corpus
        return f"{len(self.corpus)} photographs to train on."

    def memory(self) -> str:
        settings, train, workers = self.settings, self.settings.train, self.plan.workers
        passes, available = train.accumulation, self.hardware.gpu_memory
        if self.plan.use_gpu:
            use = memory_on_gpu(settings, self.start, self.teachers)
            passes = fitting_accumulation(train, workers, use, available) if available else passes
        else:
            use = weigh(settings, choose_dtype(train.precision, torch.device("cpu")), self.start, self.teachers)
        self.per_pass = train.batch_size // passes // workers
        self.result.memory_gib = needed = use.of_pass(self.per_pass)
        found = f"About {needed:.1f} GiB for each worker, whose passes have {self.per_pass} photographs each."
        has = psutil.virtual_memory().total / GIB
        if self.cluster.is_local() and not self.plan.use_gpu and needed * workers > has:
            raise UserError(
                f"{found} This machine has {has:.0f} GiB. Raise train.accumulation, or use a smaller recipe."
            )
        return found

    def speed(self) -> str:
        settings, plan = self.settings, self.plan
        photographs = len(self.corpus) if self.corpus else ASSUMED_PHOTOGRAPHS
        steps = run_length(settings.train, photographs, plan.cores) if settings.views.train_vit else 0
        speed = speed_on(self.cluster, plan, settings, self.per_pass, self.start, self.teachers, self.corpus)
        self.result.seconds = speed.seconds(settings, steps, photographs, plan.workers)
        work = f"{steps:,} steps" if steps else "the views"
        if steps and settings.learns_views:
            work += " and the views"
        is_known = self.corpus or settings.train.steps
        assumed = "" if is_known else f", if there are {photographs:,} photographs (--data tells)"
        lesions = " the lesion network," if settings.learns_views and not self.corpus else ""
        return (
            f"{plan.workers / speed.training_image:.1f} images/s, from a few steps of one worker. "
            f"Training would take about {roughly(self.result.seconds)} for {work}{assumed}.\n"
            f"That leaves out start-up,{lesions} waiting for data, and the exchange between workers."
        )


def _check_system() -> str:
    if sys.platform == "win32":
        raise UserError("retlab doesn't run on Windows itself. Install it in WSL 2.")
    versions = package_versions()
    return ", ".join(f"{name} {versions[name]}" for name in ("python", "ray", "torch"))


def _check_writable(folders: list[Location]) -> str:
    for folder in folders:
        while folder.is_local and not folder.is_dir():  # a check leaves no folder behind
            folder = folder.parent
        marker = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            marker.write_bytes(b"retlab")
            marker.read_bytes()
            marker.remove()
        except RetlabError as error:
            cause = first_line(error).replace(str(marker), str(folder))
            raise UserError(f"{cause}\nGive --out and RETLAB_HOME a folder or bucket that you may write to.") from error
    return f"Can write to {' and '.join(map(str, folders))}."


def _check_tracking(cluster: Cluster, experiment: str) -> str:
    tracking.Tracker(experiment)
    if kept := backup_folder():
        return f"{tracking.shown_uri()}, copied to {kept}."
    if tracking.is_on_this_machine() and not cluster.is_local():
        raise Doubtful(
            f"{tracking.shown_uri()} is lost with this node. Set MLFLOW_TRACKING_URI to a server, or leave it unset "
            "and set RETLAB_HOME to an s3:// path."
        )
    return tracking.shown_uri()


def _check_credentials(cluster: Cluster) -> str:
    """Only the driver needs these two. S3's are tried by the checks of storage."""
    from huggingface_hub import get_token

    config = Location.of(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    has_key = os.environ.get("RETLAB_PSEUDONYM_KEY") or (config / "retlab/pseudonym.key").is_file()
    token = "A Hugging Face token is set." if get_token() else "No Hugging Face token: only gated weights need one."
    if not has_key and not cluster.is_local():
        raise Doubtful(
            f"{token} There is no pseudonym key, so DICOM patients would get other pseudonyms on each cluster. "
            "Run `make secrets` before `ray up`, or set RETLAB_PSEUDONYM_KEY."
        )
    return token


def _check_versions(cluster: Cluster) -> str:
    ours = package_versions()
    answers = [] if cluster.is_local() else list(ask_other_nodes(package_versions))
    for address, theirs in answers:
        if differ := [name for name in ours if name != "retlab" and theirs.get(name) != ours[name]]:
            found = ", ".join(f"{name} {theirs.get(name, 'missing')} against {ours[name]} here" for name in differ)
            raise UserError(f"The node at {address} has {found}. Install requirements.lock on every node.")
    return f"{len(answers)} other nodes have this one's versions." if answers else "There is one node."
