import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from retlab.errors import RetlabError, UserError
from retlab.io import leases
from retlab.io.records import claimed
from retlab.io.storage import Location

HOLD = """
import sys
from retlab.io.records import claimed
from retlab.io.storage import Location
with claimed(Location.of(sys.argv[1]), "run", {}):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(leases, "WATCH_SECONDS", 0.02)


def test_a_living_job_keeps_others_out_and_a_killed_one_doesnt(tmp_path):
    folder, pipes = Location.of(tmp_path / "run"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, folder.uri], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match=f"Another job .* {holder.pid} on"), claimed(folder, "run", {}):
            pass
        holder.kill()
    (folder / f"shards/.{'0' * 32}.partial").write_bytes(b"half")
    with claimed(folder, "run", {}):
        pass
    assert [entry.path for entry in folder.files()] == ["retlab.json"]


def test_a_silent_lease_from_another_machine_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "DEAD_AFTER_SECONDS", 0.2)
    folder = Location.of(tmp_path)
    (folder / ".lease-0").write_json({"host": "other", "process": 1, "processes": "other", "renewals": 7})
    with claimed(folder, "run", {}):
        assert ".lease-0" not in folder.names()


def test_jobs_that_start_together_and_wait_take_turns(tmp_path):
    counter = Location.of(tmp_path / "counter")
    counter.write_json(0)

    def add_one(_):
        with leases.sole_writer(counter.parent, wait=True):
            before = counter.read_json()
            time.sleep(0.02)
            counter.write_json(before + 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(18)))
    assert counter.read_json() == 18


def test_a_job_whose_lease_was_taken_stops(tmp_path, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def work():
        with leases.sole_writer(Location.of(tmp_path)):
            for _ in range(3000):
                for lease in tmp_path.glob(".lease-*"):
                    lease.unlink()
                time.sleep(0.01)

    with pytest.raises(RetlabError, match="another job has taken it over"):
        work()
