import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from helpers import probes
from helpers.probes import MaskedProbe, Probe, assert_config_error

import purejaxrl as prl
from purejaxrl.envs import checker


@pytest.fixture(autouse=True)
def shorten_rollouts(monkeypatch):
    """Limits the rollouts to 256 steps, which still exceed the time limit of MountainCar."""
    monkeypatch.setattr(checker, "_MAX_STEPS", 256)


@struct.dataclass
class FaultParams(probes.ProbeParams):
    # Episodes end long before the time limit, as they do under a random policy in most tasks.
    length: int = 4
    max_steps_in_episode: int = 5000
    has_nan_observation: bool = False
    has_nan_reward: bool = False
    has_frozen_time: bool = False
    terminates_at_limit: bool = False
    has_wrong_final_observation: bool = False


class FaultInjectionProbe(Probe):
    """Traced flags select the contract violations, so that they share one compiled program."""

    def is_terminated(self, state, params):  # identifies gymnax 1.x code, which is not adapted
        return state.time >= params.length

    def step_env(self, key, state, action, params):
        observation, state, reward, done, info = super().step_env(key, state, action, params)
        return (
            jnp.where(params.has_nan_observation, jnp.nan, observation),
            state.replace(time=jnp.where(params.has_frozen_time, 0, state.time)),
            jnp.where(params.has_nan_reward, jnp.nan, reward),
            done | (params.terminates_at_limit & (state.time >= params.max_steps_in_episode)),
            info,
        )

    def step(self, key, state, action, params):
        observation, *results = super().step(key, state, action, params)
        return jnp.where(params.has_wrong_final_observation, 2, 1) * observation, *results


FAULT_INJECTION_PROBE = FaultInjectionProbe()


def patch_method(base, method_name, transform):
    """Returns an instance of `base` whose method returns `transform(params, *results)`."""

    def call_and_transform(self, *args):
        results = getattr(base, method_name)(self, *args)
        return transform(args[-1], *(results if isinstance(results, tuple) else (results,)))

    return type("PatchedProbe", (base,), {method_name: call_and_transform})()


def patch_step_env(transform):
    return patch_method(Probe, "step_env", transform)


class NoObservationSpaceProbe(Probe):
    observation_space = environment.Environment.observation_space


class NoActionSpaceProbe(Probe):
    action_space = environment.Environment.action_space


class MaskedBoxProbe(probes.BoxProbe):
    legal_actions = MaskedProbe.legal_actions


NARROW_SPACE = spaces.Dict({"cue": spaces.Discrete(2), "grid": spaces.Box(0, 1, (2, 2))})
INVALID_ENVS = {
    "reward must be a scalar": patch_step_env(
        lambda params, observation, state, reward, *rest: (observation, state, jnp.ones(2), *rest)
    ),
    "fails under jit: TracerBool": patch_step_env(
        lambda params, *results: results if params.first else None
    ),
    "fails under jit: TypeError": patch_step_env(
        lambda params, observation, *rest: (observation[:1], *rest)
    ),
    "it returned 4 values": patch_method(Probe, "step", lambda params, *results: results[:4]),
    "final_observation'. must have the shapes": patch_method(
        Probe, "step", lambda params, *results: (*results[:5], {"final_observation": 0.0})
    ),
    "but observation_space declares": patch_method(
        Probe, "observation_space", lambda params, space: spaces.Box(0, 1, (3,))
    ),
    "does not describe observation": NoObservationSpaceProbe(),
    "must define action_space": NoActionSpaceProbe(),
    r"\['cue'\] spans 0..2, outside Discrete\(2\)": patch_method(
        MaskedProbe, "observation_space", lambda params, space: NARROW_SPACE
    ),
    "contains non-integers": patch_method(
        type(patch_step_env(lambda params, observation, *rest: (observation / 2, *rest))),
        "observation_space",
        lambda params, space: spaces.Discrete(2),
    ),
    "allows no action": patch_method(
        MaskedProbe, "legal_actions", lambda params, mask: mask & False
    ),
    r"must return bool\[3\], got int32": patch_method(
        MaskedProbe, "legal_actions", lambda params, mask: mask * 1
    ),
    "legal_actions fails under jit": patch_method(
        MaskedProbe, "legal_actions", lambda params, mask: mask if params.first else ~mask
    ),
    "legal_actions needs a Discrete": MaskedBoxProbe(),
}


@pytest.mark.parametrize("message", INVALID_ENVS)
def test_check_env_reports_invalid_interface(message):
    with assert_config_error(message):
        prl.check_env(INVALID_ENVS[message], probes.ProbeParams(length=4, max_steps_in_episode=8))


@pytest.mark.parametrize(
    ("flag_name", "message"),
    [
        ("has_nan_observation", "observation contains NaN"),
        ("has_nan_reward", "reward is NaN"),
        ("has_frozen_time", "must add 1 to state.time"),
        ("terminates_at_limit", "reports the time limit as terminated"),
        ("has_wrong_final_observation", "final_observation'. differs"),
    ],
)
def test_check_env_reports_invalid_values(flag_name, message):
    with assert_config_error(message):
        prl.check_env(FAULT_INJECTION_PROBE, FaultParams(**{flag_name: True}))


def test_check_env_lists_all_violations():
    params = FaultParams(has_nan_observation=True, has_nan_reward=True)
    with assert_config_error("observation contains NaN or infinity; reward is NaN"):
        prl.check_env(prl.make(FAULT_INJECTION_PROBE, params))


@pytest.mark.parametrize(
    "env",
    [
        prl.make(FAULT_INJECTION_PROBE, FaultParams()),
        probes.BOX_CHOICE,
        probes.MASKED,
        "MountainCar-v0",
        "DeepSea-bsuite",
    ],
    ids=lambda env: getattr(env, "name", env),
)
def test_check_env_accepts_valid_env(env):
    prl.check_env(env)
