"""Ray Tune: the `Tuner` that schedules a search's trials, and the results that it keeps."""

from __future__ import annotations

import contextlib
import logging
import uuid

from ray import tune
from ray.tune.logger import JsonLoggerCallback

from retlab.cluster.connection import explained_failures
from retlab.cluster.local_ray import environment
from retlab.errors import UserError
from retlab.io import migrations
from retlab.io.storage import Location
from retlab.pipeline.trials import Trainable, from_config
from retlab.pipeline.tune_hooks import CrashRecorder, JournalScheduler, JournalSearcher, TrialSource

TRIALS_PER_ROUND = 2000  # Tune keeps every trial of a run in memory, and visits them all at each of its steps
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # its TensorBoard logger counts reports, not training steps
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would swallow Ctrl-C, and return as if the round had ended
    "TUNE_GLOBAL_CHECKPOINT_S": "120",
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output can't be silenced
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def run_trials(trainable: Trainable, source: TrialSource, folder: Location) -> None:
    """All that remain, in rounds. Tune keeps its record of each round in `folder`."""
    filesystem, storage_path = folder.arrow_path()
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    while source.remaining:
        tuner = tune.Tuner(
            trainable.code,
            tune_config=tune.TuneConfig(
                search_alg=JournalSearcher(source),
                scheduler=JournalScheduler(source),
                num_samples=min(source.remaining, TRIALS_PER_ROUND),
                max_concurrent_trials=trainable.at_once,
                reuse_actors=trainable.reuse_actors,
                trial_name_creator=lambda trial: from_config(trial.config).title,
                trial_dirname_creator=lambda trial: from_config(trial.config).name,
            ),
            run_config=tune.RunConfig(
                name=f"round-{len(folder.names()):03d}-{uuid.uuid4().hex[:6]}",
                storage_path=storage_path,
                storage_filesystem=filesystem,
                failure_config=tune.FailureConfig(max_failures=1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[CrashRecorder(source), JsonLoggerCallback()],
                verbose=0,
            ),
        )
        with environment(TUNE_ENVIRONMENT), explained_failures(Exception):
            tuner.fit()


def result_grid(folder: Location, metric: str) -> tune.ResultGrid:
    """Tune's own record of the trials that ended, over all the rounds and restarts of a search."""
    migrations.provide_former_tune_module()
    rounds = []
    for name in folder.names():
        filesystem, path = (folder / name).arrow_path()
        with contextlib.suppress(ValueError):  # it was killed before Tune saved anything
            rounds.append(tune.ExperimentAnalysis(path, storage_filesystem=filesystem))
    if not rounds:
        raise UserError(f"{folder} holds no results of Ray Tune's. trials.csv, beside it, has every trial.")
    ended = [trial for analysis in rounds for trial in analysis.trials if trial.is_finished()]
    latest = {from_config(trial.config).number: trial for trial in ended}
    whole_search = tune.ExperimentAnalysis(
        rounds[-1].experiment_path,
        storage_filesystem=filesystem,
        trials=list(latest.values()),
        default_metric=metric,
        default_mode="max",
    )
    return tune.ResultGrid(whole_search)
