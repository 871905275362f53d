"""What MLflow is given, and the making of its store."""

import contextlib
import errno
import sqlite3

import pytest
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st
from mlflow.store.db import utils as mlflow_database
from mlflow.utils.validation import _validate_param

from retlab import tracking
from retlab.config.loading import load_recipe
from retlab.errors import UserError


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return tmp_path / "mlflow.db"


def test_a_full_disk_leaves_no_store_and_is_named(database, monkeypatch):
    def fill_the_disk(engine):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(mlflow_database, "_upgrade_db", fill_the_disk)  # after the first tables
    with pytest.raises(UserError, match="No space left"):
        tracking.Tracker("any")
    assert not database.exists()


def test_a_half_made_store_is_made_again_and_a_whole_one_is_kept(database):
    mlflow_database.InitialBase.metadata.create_all(sqlalchemy.create_engine(f"sqlite:///{database}"))
    with contextlib.closing(sqlite3.connect(database)) as store:
        store.execute("CREATE TABLE latest_metrics (key)")  # a migration that was cut off, and fails when repeated
    with tracking.Tracker("first").run("run", {"seed": 1}, {}) as run:
        pass
    assert tracking.Tracker("second").client.get_run(run.id).data.params == {"seed": "1"}


def test_no_name_or_value_costs_a_run_its_parameters_metrics_or_tags():
    names = ["grade>=2", "grade<=2", "dr (any)", "dr [any]", "../up", "a//b", "", "x" * 300, "x" * 301, "视网膜"]
    texts = {"path": "caf\udce9\0", "long": "y" * 9000}
    numbered = {name: str(number) for number, name in enumerate(names)}
    tracker = tracking.Tracker("names", warn=pytest.fail)
    with tracker.run("caf\udce9" * 100, numbered | texts, numbered | texts) as run:
        run.log_metrics({name: number for number, name in enumerate(names)})
    stored = tracker.client.get_run(run.id).data
    assert sorted(stored.metrics.values()) == list(range(len(names)))
    assert (stored.metrics["grade_ge_2"], stored.metrics["视网膜"]) == (0, 9)
    for pairs in (stored.params, stored.tags):
        assert set(numbered.values()) <= set(pairs.values())
        assert (pairs["path"], set(pairs["long"])) == ("caf\\udce9", {"y"})


@given(st.text("a./ >=\n:é") | st.text())
def test_mlflow_takes_every_name_and_one_that_it_has_is_left_alone(name):
    taken = tracking.mlflow_name(name)
    assert _validate_param(taken, "").key == taken == tracking.mlflow_name(taken)


def test_pictures_of_real_eyes_are_logged_only_on_request():
    assert [tracking.takes_pictures(wanted, synthetic=False) for wanted in (None, True)] == [False, True]
    assert [tracking.takes_pictures(wanted, synthetic=True) for wanted in (None, False)] == [True, False]


def test_a_term_that_is_off_logs_its_weight_alone():
    teachers = {"on": {"encoder": "start"}, "off": {"encoder": "start", "weight": 0}}
    changes = {"loss": {"hmi_weight": 0, "aux_weight": 0.5, "teachers": teachers}, "train.steps": 3}
    logged = tracking.pretraining_parameters(load_recipe("paper", changes), "paper")
    assert (logged["recipe"], logged["loss.hmi_weight"], logged["loss.teachers.off.weight"]) == ("paper", 0, 0)
    assert {"loss.aux_encoder", "loss.teachers.on.encoder", "model.decoder_depth", "train.steps"} <= logged.keys()
    unused = {"loss.hmi_start", "frequency.cutoff", "loss.teachers.off.encoder", "train.epochs", "views.features"}
    assert not unused & logged.keys()


def test_a_vit_that_is_left_alone_logs_no_loss_weight():
    logged = tracking.pretraining_parameters(load_recipe("paper", {"views": {"join": True, "train_vit": False}}))
    assert not [name for name in logged if name.startswith(("loss.", "optimizer."))]
    assert {"seed", "model.encoder", "views.features"} <= logged.keys()
