import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import PROJECT
from support.clinic import labelled_dataset

# Several processes share the cores, and OpenMP's idle threads would spin on them. Set before torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)

settings.register_profile("retlab", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("retlab")


@pytest.fixture(scope="session", autouse=True)
def scratch_workspace(tmp_path_factory):
    """Keeps runs, caches and tracking out of the checkout and the user's home, and off any cluster of theirs."""
    home = tmp_path_factory.mktemp("workspace")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RETLAB_HOME", str(home))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield home


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("RETLAB_TEST_DATA", PROJECT.parent / "shared/data"))
    if not folder.is_dir():
        pytest.skip("the real photographs are absent: set RETLAB_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cluster(scratch_workspace):
    """One local Ray for all the tests that run in this process."""
    from retlab.cluster.connection import Cluster

    with Cluster() as shared:
        shared.connect()
        yield shared


@pytest.fixture(scope="session")
def photographs(tmp_path_factory):
    from retlab.data.synthetic import write_synthetic_photographs
    from retlab.io.storage import Location

    folder = tmp_path_factory.mktemp("source") / "photographs"
    write_synthetic_photographs(Location.of(folder), 48, size=96)
    return folder


@pytest.fixture(scope="session")
def dataset(cluster, photographs, tmp_path_factory):
    import retlab

    return Path(retlab.prepare(photographs, tmp_path_factory.mktemp("prepared") / "dataset").out)


@pytest.fixture(scope="session")
def clinic(cluster, tmp_path_factory):
    return labelled_dataset(tmp_path_factory.mktemp("clinic"), 1000, 120, official=True)


@pytest.fixture(scope="session")
def elsewhere(cluster, tmp_path_factory):
    return labelled_dataset(tmp_path_factory.mktemp("elsewhere"), 2000, 48, official=False)
