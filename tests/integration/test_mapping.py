"""The one mapper, on real Ray."""

import os
import time

import numpy as np
import pytest

from retlab.cluster.mapping import map_calls
from retlab.cluster.object_store import Shared
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload
from retlab.errors import UserError


def test_tasks_give_their_results_in_order_and_their_own_errors(cluster):
    def times(number, factor):
        time.sleep(0.3 * (number == 0))
        if number == 9:
            raise UserError("nine")
        return number * factor, os.getpid()

    factor = Shared(3)
    results = list(map_calls(cluster, times, [(number, factor) for number in range(9)], Workload("files", 9)))
    assert [product for product, _ in results] == list(range(0, 27, 3))
    assert os.getpid() not in {process for _, process in results}
    with pytest.raises(UserError, match=r"^nine$"):
        list(map_calls(cluster, times, [(9, 1)], Workload("files")))


def test_actors_give_every_block_in_order(cluster):
    blocks = list(map_rows(cluster, lambda rows, _: (rows**2, os.getpid()), Workload("embedding", 300), "Squaring"))
    np.testing.assert_array_equal(np.concatenate([rows for rows, _ in blocks]), np.arange(300))
    np.testing.assert_array_equal(np.concatenate([squares for _, (squares, _) in blocks]), np.arange(300) ** 2)
    assert os.getpid() not in {process for _, (_, process) in blocks}
