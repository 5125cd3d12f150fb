"""PyTorch gives the values that the scenarios expect."""

import pytest
import torch
import torch.utils.checkpoint

from tests.autograd.scenario import all_scenarios

SCENARIOS = all_scenarios()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name):
    assert SCENARIOS[name].run(torch) == SCENARIOS[name].in_pytorch
