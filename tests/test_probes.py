"""Positive and negative controls for the helpers that detect compilation."""

import functools

import jax
import pytest
from helpers.probes import assert_config_error, record_compilations
from helpers.toy import ENV, ToyAgent, ToyPolicy, run_toy_agent

import purejaxrl as prl

KEY = jax.random.key(0)


def make_uncached_agent():
    """Returns an agent of a new class, so that no cache has its programs."""
    return type("UncachedAgent", (ToyAgent,), {})()


def make_uncached_policy():
    """Returns a policy of a new class, so that no cache has its programs."""
    policy_class = type("UncachedPolicy", (ToyPolicy,), {})
    return policy_class(ENV.observation_space, ENV.action_space, jax.numpy.float32(0))


ENTRY_POINTS = {
    "train": lambda: prl.train(make_uncached_agent(), ENV, KEY, 8),
    "evaluate": lambda: prl.evaluate(make_uncached_policy(), ENV, KEY, 1),
    "rollout": lambda: prl.rollout(make_uncached_policy(), ENV, KEY),
    "run": lambda: run_toy_agent(make_uncached_agent(), eval_episodes=0),
}


def call_and_raise(function):
    function()
    raise prl.ConfigError("invalid setting")


@pytest.mark.parametrize("entry_point", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_assert_config_error_detects_compilation(entry_point):
    with (
        pytest.raises(AssertionError, match="compiled before the ConfigError"),
        assert_config_error("invalid setting"),
    ):
        call_and_raise(entry_point)


def test_assert_config_error_ignores_other_programs():
    def train(value):
        return value + 1

    with record_compilations() as program_names, assert_config_error("invalid setting"):
        call_and_raise(functools.partial(jax.jit(train), 0))
    assert program_names == ["jit(train)"]
