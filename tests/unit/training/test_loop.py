import math

import pytest
import torch

from retlab.training.loop import cosine_schedule, train_steps, warmup_cosine_schedule


def moves(schedule_of, steps, slope=1.0, clipped=False):
    """How far each step of plain SGD, with a peak rate of 1, moves a weight whose gradient is `slope`."""
    network = torch.nn.Linear(1, 1, bias=False)
    optimizer, positions = torch.optim.SGD(network.parameters(), 1), [network.weight.item()]

    def loss_of(_):
        return slope * network.weight.sum()

    for _ in train_steps(optimizer, schedule_of(optimizer), range(steps), loss_of, network if clipped else None):
        positions.append(network.weight.item())
    return (-torch.tensor(positions).diff()).tolist()


def test_the_cosine_starts_at_the_peak_and_a_gradient_is_clipped_on_request():
    rates = [1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]
    assert moves(lambda optimizer: cosine_schedule(optimizer, 4), 4, 3) == pytest.approx([3 * r for r in rates], 1e-4)
    assert moves(lambda optimizer: cosine_schedule(optimizer, 4), 4, 3, clipped=True) == pytest.approx(rates, 1e-4)


def test_the_warm_up_rises_to_the_cosine_and_a_resumed_one_goes_on():
    whole = moves(lambda optimizer: warmup_cosine_schedule(optimizer, 10, 0.2), 10)
    assert whole[:3] == pytest.approx([0.25, 0.75, (2 + math.sqrt(2)) / 4], abs=1e-5)
    resumed = moves(lambda optimizer: warmup_cosine_schedule(optimizer, 10, 0.2, first_step=6), 4)
    assert resumed == pytest.approx(whole[6:], abs=1e-5)
