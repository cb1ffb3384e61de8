"""Small gymnax environments whose true values are known, and helpers that many tests use.

The variants differ only in traced parameters, so that they share compiled programs.
"""

import contextlib
import inspect
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import purejaxrl as prl

PENALTY = -1000.0
# The modules that dispatch the programs of `train`, `evaluate`, `rollout` and `run`.
TRAINING_MODULES = ("purejaxrl.training", "purejaxrl.evaluation", "purejaxrl.experiments.execution")
# The modules whose stack frames lie between the caller of a program and a compilation listener.
DISPATCH_MODULES = ("jax.", "jaxlib.", "contextlib", "purejaxrl._jax.", __name__)


@struct.dataclass
class ProbeState(environment.EnvState):
    cue: jax.Array


@struct.dataclass
class ProbeParams(environment.EnvParams):
    first: float = 0.0  # the reward of an episode's first step
    later: float = 0.0  # the reward of each later step
    cued: float = 0.0  # the reward's coefficient on the observed sign
    skill: float = 0.0  # the reward's coefficient on the action's score
    lucky: float = 0.0  # the reward of an episode's last step, with probability 0.25
    length: int = 1  # the number of steps until termination
    max_steps_in_episode: int = 2


class Probe(environment.Environment):
    """Observes `[sign > 0, started]`. The sign is sampled at each reset; action 1 matches +1."""

    @property
    def default_params(self):
        return ProbeParams()

    def reset_env(self, key, params):
        state = ProbeState(time=jnp.int32(0), cue=jax.random.randint(key, (), 0, 2))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        reward = (
            jnp.where(state.time == 0, params.first, params.later)
            + params.cued * (2 * state.cue - 1)
            + params.skill * self.compute_score(state, action)
            + params.lucky * (jax.random.bernoulli(key, 0.25) & (state.time + 1 == params.length))
        )
        state = self.advance_state(state.replace(time=state.time + 1))
        info = {"time": state.time, "action": action}
        return self.get_obs(state), state, reward, state.time >= params.length, info

    def advance_state(self, state):
        return state

    def compute_score(self, state, action):
        return action == state.cue

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.cue, state.time > 0], jnp.float32)

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-1, 1, (2,))


class BoxProbe(Probe):
    """The best action is `[2 + sign, 0.5]`, in bounds of unequal size and centre."""

    def compute_score(self, state, action):
        error = (action - jnp.array([1.0 + 2 * state.cue, 0.5])) / jnp.array([2.0, 1.0])
        return 1 - jnp.sum(error**2)

    def action_space(self, params):
        return spaces.Box(jnp.array([0.0, -1.0]), jnp.array([4.0, 1.0]), (2,))


class MaskedProbe(Probe):
    """The cue counts modulo 3. Action `cue` is illegal and scores `PENALTY`; the next scores 1."""

    def advance_state(self, state):
        return state.replace(cue=(state.cue + 1) % 3)

    def compute_score(self, state, action):
        return jnp.where(action == state.cue, PENALTY, action == (state.cue + 1) % 3)

    def legal_actions(self, state, params):
        return jnp.arange(3) != state.cue

    def get_obs(self, state, params=None, key=None):
        return {"cue": state.cue, "grid": jnp.eye(2, dtype=jnp.uint8)}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        grid = spaces.Box(0, 1, (2, 2), jnp.uint8)
        return spaces.Dict({"cue": spaces.Discrete(3), "grid": grid})


class TreeProbe(BoxProbe):
    """`MaskedProbe`'s observations with `BoxProbe`'s actions, all of which score above 0."""

    get_obs, observation_space = MaskedProbe.get_obs, MaskedProbe.observation_space

    def compute_score(self, state, action):
        return 0.75 + super().compute_score(state, action) / 4


TREE_PROBE = TreeProbe()
PROBE, BOX_PROBE, MASKED_PROBE = Probe(), BoxProbe(), MaskedProbe()

CONSTANT_REWARD = prl.make(PROBE, first=1.0)
OBSERVED_REWARD = prl.make(PROBE, cued=1.0)
DELAYED_REWARD = prl.make(PROBE, later=1.0, length=2)
DISCRETE_CHOICE = prl.make(PROBE, skill=1.0)
BOX_CHOICE = prl.make(BOX_PROBE, skill=1.0)
# The first reward is lower, so bootstrapping from the observation after a reset changes the value.
TIME_LIMIT = prl.make(PROBE, first=-1.0, later=1.0, length=1000)
MASKED = prl.make(MASKED_PROBE, skill=1.0, length=1000, max_steps_in_episode=4)


def make_observation(sign=1, started=False):
    """Returns one observation of `Probe` or `BoxProbe`."""
    return np.array([sign > 0, started], np.float32)


def make_masked_batch(num_steps, num_envs):
    """Returns a random trajectory in the shapes of `MASKED`, with terminations and truncations."""
    random, shape = np.random.default_rng(0), (num_steps, num_envs)

    def sample_view():
        cue, grid = random.integers(0, 3, shape), random.integers(0, 2, (*shape, 2, 2), np.uint8)
        return prl.View({"cue": cue, "grid": grid}, cue[..., None] != np.arange(3))

    view, end_kind = sample_view(), random.integers(0, 4, shape)
    action = (view.observation["cue"] + random.integers(1, 3, shape)) % 3
    reward = np.float32(random.normal(size=shape))
    return prl.Trajectory(view, action, reward, end_kind == 0, end_kind == 1, sample_view())


def to_numpy(tree):
    """Returns `tree` with every leaf as a NumPy array, including random keys."""

    def convert_leaf(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(convert_leaf, tree)


def assert_close(actual, expected, tolerance=1e-5):
    """Asserts that two pytrees have the same structure, and values within `tolerance`."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, actual_leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert actual_leaf.shape == expected_leaf.shape, name
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance, err_msg=name
        )


def compute_relative_error(actual, expected):
    """Returns the norm of two pytrees' difference, divided by the norm of `expected`."""
    actual, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(to_numpy(tree))], dtype=float)
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


@contextlib.contextmanager
def use_target_platform(platform):
    """Returns a context in which the library tunes its traces for a device of `platform`."""
    client = types.SimpleNamespace(platform_version="")
    device = types.SimpleNamespace(platform=platform, client=client)
    with mock.patch.object(jax, "local_devices", return_value=[device]):
        yield


def find_caller_module():
    """Returns the name of the innermost module on the call stack outside `DISPATCH_MODULES`."""
    frame = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(DISPATCH_MODULES):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")


@contextlib.contextmanager
def record_compilations(caller_modules=""):
    """Yields a list that collects the name of each program that is compiled in the context.

    Args:
        caller_modules: A prefix, or a tuple of prefixes. A program is recorded only if the name of
            the module that dispatched it starts with one.
    """
    names = []

    def record_event(event, duration, **details):
        is_compilation = event.endswith("backend_compile_duration")
        if is_compilation and find_caller_module().startswith(caller_modules):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@jax.jit(static_argnames="step_count")
def collect_steps(env, step_count, action=0):
    """Returns the stacked time steps of taking one action repeatedly."""
    key = jax.random.key(0)
    keys = jax.random.split(key, step_count)
    return jax.lax.scan(lambda state, key: env.step(key, state, action), env.reset(key)[0], keys)[1]


@contextlib.contextmanager
def assert_config_error(pattern):
    """Asserts that the context raises a one-line `ConfigError` before it compiles any training.

    Evaluation counts as training. A program is recognised by its caller, whatever its name is.
    """
    with (
        record_compilations(TRAINING_MODULES) as program_names,
        pytest.raises(prl.ConfigError, match=pattern) as error_info,
    ):
        yield
    assert "\n" not in str(error_info.value)
    assert not program_names, f"compiled before the ConfigError: {program_names}"
