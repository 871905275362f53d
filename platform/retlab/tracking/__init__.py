"""MLflow. Only a job's driver writes to it, in batches: SQLite takes one writer, and other nodes can't reach it."""

from retlab.tracking.location import is_on_this_machine, shown_uri, takes_pictures
from retlab.tracking.names import mlflow_name
from retlab.tracking.outbox import send_waiting
from retlab.tracking.parameters import encoder_parameters, pretraining_parameters
from retlab.tracking.runs import RunLog, RunSource, TrackedRun, Tracker, job_tags
from retlab.tracking.server import ui

__all__ = [
    "RunLog",
    "RunSource",
    "TrackedRun",
    "Tracker",
    "encoder_parameters",
    "is_on_this_machine",
    "job_tags",
    "mlflow_name",
    "pretraining_parameters",
    "send_waiting",
    "shown_uri",
    "takes_pictures",
    "ui",
]
