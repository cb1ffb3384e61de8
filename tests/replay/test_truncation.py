import pytest
from gymnax.wrappers import FlattenObservationWrapper
from helpers import probes

import purejaxrl as prl
from purejaxrl.replay import get_truncation_interval


class CustomTruncationEnv(probes.Probe):
    def is_truncated(self, state, params):
        return state.cue == 1


class CustomStepEnv(probes.Probe):
    def step(self, key, state, action, params):
        return super().step(key, state, action, params)


@pytest.mark.parametrize(
    ("simulator", "settings", "expected"),
    [
        ("CartPole-v1", {}, 500),
        ("CartPole-v1", {"action_repeat": 2}, 250),
        (FlattenObservationWrapper(probes.PROBE), {}, 2),
        (CustomTruncationEnv(), {}, 1),
        (FlattenObservationWrapper(CustomTruncationEnv()), {"frame_stack": 2}, 1),
        (CustomTruncationEnv(), {"truncation_is_terminal": True}, 2),
        (CustomStepEnv(), {}, 1),
    ],
)
def test_truncation_interval_is_time_limit_unless_overridden(simulator, settings, expected):
    assert get_truncation_interval(prl.make(simulator, **settings)) == expected
