"""A user-defined agent and environment, which compile quickly and have closed-form results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import purejaxrl as prl
from purejaxrl.agents import fields


@struct.dataclass
class ToyParams(environment.EnvParams):
    reward_scale: float = 1.0
    max_steps_in_episode: int = 4


class ToyEnv(environment.Environment):
    """An episode has four steps, and the reward of each is `reward_scale` times the action."""

    @property
    def default_params(self):
        return ToyParams()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        return (
            jnp.zeros(1),
            state.replace(time=state.time + 1),
            params.reward_scale * action[0],
            False,
            {},
        )

    def action_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (1,))

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


class ToyPolicy(prl.Policy):
    level: jax.Array

    def act(self, observation, *, memory=None, key=None, legal_actions=None):
        return self.level[None], memory


class ToyState(prl.AgentState):
    level: jax.Array
    actors: prl.Actors


class ToyAgent(prl.Agent):
    """Takes the constant action `level`.

    Each iteration adds `rate` to it, or subtracts `rate` from iteration `peak` onward.
    """

    num_envs: int = fields.size(2)
    rate: float = fields.coefficient(1.0)
    noise: float = fields.coefficient(0.0)
    peak: float = fields.coefficient(1e9)
    late_bonus: float = fields.coefficient(0.0)  # depends on the horizon, like a schedule

    @property
    def steps_per_iteration(self):
        return 4 * self.num_envs

    def init(self, env, key):
        actors = prl.Actors.start(env, key, self.num_envs)
        return ToyState(key=key, level=jnp.float32(0), actors=actors)

    def collect(self, env, state, key):
        actions = jnp.full((self.num_envs, 1), state.level)
        actors, batch, metrics = state.actors.play(env, lambda *_: (actions, None), key, 4)
        return state.replace(actors=actors), batch, metrics

    def update(self, env, state, batch, key):
        change = jnp.where(state.iteration < self.peak, self.rate, -self.rate)
        change += self.noise * jax.random.uniform(key) + self.late_bonus * state.progress
        return state.replace(level=state.level + change), {"rate": change}

    def policy(self, env, state):
        return ToyPolicy(env.observation_space, env.action_space, state.level)


ENV = prl.make(ToyEnv())
NOISY_AGENT = ToyAgent(noise=1.0, late_bonus=0.5)
TINY_PPO = prl.PPO(num_envs=2, num_steps=8, num_epochs=1, num_minibatches=2, torso=prl.MLP((4,)))


def run_toy_agent(agent=None, env_steps=80, **options):
    """Calls `prl.run` on `ENV`, by default for ten iterations with a log point after each."""
    return prl.run(agent or ToyAgent(), ENV, env_steps, **{"progress": False} | options)


def pause_at(env_steps):
    """Returns a callback that pauses the experiment once it has logged `env_steps`."""
    return lambda rows: rows.index.get_level_values("env_steps").max() >= env_steps


def assert_same_run(actual, expected):
    """Asserts that two `Run`s have bitwise equal metrics tables, states and policies."""
    for field in dataclasses.fields(actual.metrics_table):
        np.testing.assert_array_equal(
            getattr(actual.metrics_table, field.name),
            getattr(expected.metrics_table, field.name),
            field.name,
        )
    for kind in ("state", "policy", "best", *(f"snapshot-{steps}" for steps in actual.snapshots)):
        for run_index in range(actual.axes.run_count):
            np.testing.assert_equal(
                actual.checkpoint_cache.get(kind, run_index),
                expected.checkpoint_cache.get(kind, run_index),
            )


def read_directory(directory):
    """Returns the contents of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
