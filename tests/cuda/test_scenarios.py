"""The autograd scenarios (views, in-place writes, Functions, hooks, checkpoints, modes) with tensors on a GPU."""

import pytest

from tests.autograd.scenario import all_scenarios
from tests.cuda.placing import PlacingOn

# On a GPU, a deep copy gives each tensor memory of its own.
ABOUT_HOST_MEMORY = {"identity.deep_copies_of_aliases_are_aliases"}
SCENARIOS = {name: each for name, each in all_scenarios().items() if name not in ABOUT_HOST_MEMORY}


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_scenario(scenario, gpu):
    assert scenario.run(PlacingOn(gpu)) == scenario.expected
