"""Equivalent training jobs for purejaxrl and rejax, and the description of a PPO workload.

A job is a function without arguments that runs to completion and returns its step count.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import rejax

import purejaxrl as prl


class RejaxConfig(NamedTuple):
    """The name of a rejax algorithm, and the keyword arguments of its `create` method."""

    algorithm: str
    settings: dict


@dataclasses.dataclass(frozen=True)
class PPOWorkload:
    """A PPO configuration that both libraries can run. Its `str` is the label of its row."""

    env_name: str
    num_envs: int
    num_steps: int
    num_epochs: int
    num_minibatches: int
    activation: str
    iteration_count: int
    seed_count: int = 1
    hidden_sizes: tuple[int, ...] = (64, 64)
    target_speedup: float | None = None  # over rejax; `None` if only a geometric mean has a target

    def __str__(self):
        return (
            f"{self.env_name}, {self.num_envs}x{self.num_steps}, "
            f"{self.num_epochs}x{self.num_minibatches}, "
            f"{'-'.join(map(str, self.hidden_sizes))} {self.activation}, "
            f"{format_seed_count(self.seed_count)}"
        )

    @property
    def env_steps(self):
        """The number of environment steps for each seed."""
        return self.iteration_count * self.num_envs * self.num_steps

    @property
    def shared_settings(self):
        """The hyperparameters that have the same name in both libraries."""
        names = ("num_envs", "num_steps", "num_epochs", "num_minibatches")
        sizes = {name: getattr(self, name) for name in names}
        return sizes | {"learning_rate": 3e-4, "max_grad_norm": 0.5}

    @property
    def rejax_config(self):
        network = {"activation": self.activation, "hidden_layer_sizes": self.hidden_sizes}
        return RejaxConfig("PPO", self.shared_settings | {"agent_kwargs": network})

    def build_agent(self):
        # rejax always clips its value loss, so `value_clip_eps` makes the work equal.
        torso = prl.MLP(self.hidden_sizes, self.activation)
        return prl.PPO(**self.shared_settings, torso=torso, value_clip_eps=0.2)

    def build_jobs(self, sweep=None):
        """Returns the jobs of purejaxrl and rejax, by name."""
        arguments = self.env_name, self.env_steps, self.seed_count, sweep
        return build_paired_jobs(self.build_agent(), self.rejax_config, *arguments)


def build_single_step_config(agent):
    """Returns rejax's PPO with one gradient step for each rollout of the size of `agent`'s."""
    sizes = {"num_envs": agent.num_envs, "num_steps": agent.num_steps}
    return RejaxConfig("PPO", sizes | {"num_epochs": 1, "num_minibatches": 1})


def format_seed_count(seed_count):
    return f"{seed_count} seed{'s' * (seed_count > 1)}"


def build_paired_jobs(agent, rejax_config, env_name, env_steps, seed_count=1, sweep=None):
    """Returns the jobs of purejaxrl and rejax for the same budget, by name."""
    return {
        "ours": build_training_job(agent, env_name, env_steps, seed_count, sweep),
        "rejax": build_rejax_job(rejax_config, env_name, env_steps, seed_count, sweep),
    }


def build_training_job(agent, env_name, env_steps, seed_count=1, sweep=None):
    """Returns a job that trains `agent`: with `prl.train` for one seed, or else with `prl.run`."""
    env, key = prl.make(env_name), jax.random.key(0)
    if seed_count > 1:
        options = {"seeds": seed_count, "sweep": sweep, "eval_episodes": 0, "progress": False}
        return lambda: int(prl.run(agent, env, env_steps, **options).env_steps.sum())
    return lambda: jax.block_until_ready(prl.train(agent, env, key, env_steps)).env_steps


def build_rejax_algorithm(config, env, **overrides):
    """Returns the rejax algorithm for `config` on `env`, with evaluation disabled."""
    algorithm = getattr(rejax, config.algorithm).create(
        env=FiveValueEnv(env.simulator),
        env_params=env.params,
        skip_initial_evaluation=True,
        **config.settings | overrides,
    )
    return algorithm.replace(eval_callback=lambda *_: ())


def build_rejax_job(config, env_name, env_steps, seed_count=1, sweep=None):
    """Returns a job that trains with rejax, vmapped over the seeds and the `sweep` grid."""
    algorithm = build_rejax_algorithm(
        config, prl.make(env_name), total_timesteps=env_steps, eval_freq=env_steps
    )

    def train(key, swept_values):
        state, _ = algorithm.replace(**swept_values).train(key)
        params = [value.params for name, value in vars(state).items() if name.endswith("_ts")]
        return state.global_step, params

    key, swept_values = jax.random.key(0), {}
    if seed_count > 1:
        train, key = jax.vmap(train, (0, None)), jax.random.split(key, seed_count)
    if sweep:
        train, grids = jax.vmap(train, (None, 0)), np.meshgrid(*sweep.values())
        swept_values = {name: grid.ravel() for name, grid in zip(sweep, grids, strict=True)}
    jitted_train = jax.jit(train)

    def run_job():
        step_counts, _ = jax.block_until_ready(jitted_train(key, swept_values))
        return sum(step_counts.ravel().tolist())

    return run_job


class FiveValueEnv:
    """Adapts a gymnax 1.x environment to the five-value `step` that rejax expects."""

    def __init__(self, env):
        self.env, self.reset, self.default_params = env, env.reset, env.default_params
        self.action_space, self.observation_space = env.action_space, env.observation_space

    def step(self, key, state, action, params):
        observation, state, reward, terminated, truncated, info = self.env.step(
            key, state, action, params
        )
        return observation, state, reward, terminated | truncated, info
