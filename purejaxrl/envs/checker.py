"""`check_env`: runs random episodes and reports violations of the environment contract."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.adapters.simulator import Simulator, replace_limit
from purejaxrl.envs.adapters.space_inference import get_declared_space
from purejaxrl.envs.base import Env, TimeStep, View, validate_env
from purejaxrl.envs.registry import make
from purejaxrl.envs.spaces import format_discrete, sample_random_action
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.errors import ConfigError
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, EnvState, PRNGKey

_NUM_ENVS = 8
_MAX_STEPS = 2000


def check_env(env: str | Env | Simulator, params: EnvParams = None) -> None:
    """Checks that an environment follows the gymnax 1.x contract.

    It runs 8 environments with random actions for up to 2000 steps, under `jit` and `vmap`. The
    contract applies to the unwrapped environment, so the wrappers of `make` are removed first.

    Args:
        env: A single-agent environment, or its name, as `make` accepts it.
        params: The environment's parameters. Its defaults are used if this is None.

    Raises:
        ConfigError: Lists every violation found: a wrong shape, a value that is not finite, an
            index outside its space, a state with no legal action, a step counter that does not
            advance, or a time limit that is reported as a termination.
    """
    validate_env(make(env, params))
    unwrapped, _ = unwrap_env(make(env, params, truncation_is_terminal=False))
    step_count = min(int(unwrapped.max_steps) + 1, _MAX_STEPS)
    views, time_steps = jax.device_get(_collect_rollouts(unwrapped, step_count))
    # Random actions may never reach the time limit, so the rollouts are repeated with a limit of 1.
    one_step_env = dataclasses.replace(unwrapped, params=replace_limit(unwrapped.params, 1))
    _, one_step_episodes = jax.device_get(_collect_rollouts(one_step_env, step_count))
    violations = [
        *_find_observation_violations(unwrapped, views, time_steps),
        *_find_mask_violations(views, time_steps),
        *_find_episode_violations(unwrapped, time_steps, one_step_episodes),
    ]
    if violations:
        raise ConfigError(f"{unwrapped.name}: " + "; ".join(dict.fromkeys(violations)))


@jax.jit(static_argnames="step_count")
def _collect_rollouts(env: GymnaxEnv, step_count: int) -> tuple[View, TimeStep]:
    """Returns the `[T, B]` input views and time steps of a uniformly random policy."""

    def step(
        carry: tuple[EnvState, View], key: PRNGKey
    ) -> tuple[tuple[EnvState, View], tuple[View, TimeStep]]:
        state, view = carry
        action_key, step_key = jax.random.split(key)
        action = sample_random_action(env.action_space, action_key, view.legal_actions)
        state, time_step = env.step(step_key, state, env.action_space.scale(action))
        return (state, time_step.view), (view, time_step.replace(view=None))

    def collect_rollout(key: PRNGKey) -> tuple[View, TimeStep]:
        reset_key, steps_key = jax.random.split(key)
        _, steps = jax.lax.scan(step, env.reset(reset_key), jax.random.split(steps_key, step_count))
        return steps

    return jax.vmap(collect_rollout, out_axes=1)(jax.random.split(make_key(0), _NUM_ENVS))


def _find_observation_violations(
    env: GymnaxEnv, views: View, time_steps: TimeStep
) -> Iterator[str]:
    continues = ~time_steps.ended[:-1]
    for (path, observed), final, leaf in zip(
        jax.tree.leaves_with_path(views.observation),
        jax.tree.leaves(time_steps.final_view.observation),
        env.observation_space.leaves,
        strict=True,
    ):
        name = f"observation{jax.tree_util.keystr(path)}"
        space = get_declared_space(env.simulator, env.params, path)
        # No agent reads the final observation of a termination.
        values = np.concatenate([observed.ravel(), final[time_steps.truncated].ravel()])
        if space is None:
            yield f"observation_space(params) does not describe {name}"
        elif tuple(np.ravel(getattr(space, "shape", ()))) != leaf.shape:
            yield f"{name} has shape {leaf.shape} but observation_space declares {space!r}"
        if not np.isfinite(values).all():
            yield f"{name} contains NaN or infinity"
        # The compiler may compute the two arrays separately, and round them differently.
        elif not np.allclose(observed[1:][continues], final[:-1][continues], rtol=1e-4, atol=1e-5):
            yield f"info['final_observation'] differs from {name} in the middle of an episode"
        if leaf.categories and (values != np.floor(values)).any():
            yield f"{name} contains non-integers, but observation_space declares it Discrete"
        low, high = values.min().item(), values.max().item()
        if leaf.categories and (low < leaf.start or high >= leaf.start + leaf.categories):
            declared = format_discrete(leaf.categories, leaf.start)
            yield f"{name} spans {low}..{high}, outside {declared}"


def _find_mask_violations(views: View, time_steps: TimeStep) -> Iterator[str]:
    masks, final_masks = views.legal_actions, time_steps.final_view.legal_actions
    if masks is not None and final_masks is not None:
        truncation_masks = final_masks[time_steps.truncated]
        if not (masks.any(axis=-1).all() and truncation_masks.any(axis=-1).all()):
            yield "legal_actions allows no action in a state that is not terminal"


def _find_episode_violations(
    env: GymnaxEnv, time_steps: TimeStep, one_step_episodes: TimeStep
) -> Iterator[str]:
    if not np.isfinite(np.asarray(time_steps.reward)).all():
        yield "reward is NaN or infinite"
    for ended, limit in ((time_steps.ended, int(env.max_steps)), (one_step_episodes.ended, 1)):
        if len(ended) > limit and not ended[:limit].any(axis=0).all():
            yield "an episode exceeds max_steps_in_episode; step_env must add 1 to state.time"
    # A time limit that changes the reward is part of the task.
    is_reward_equal = np.isclose(one_step_episodes.reward[0], time_steps.reward[0])
    if (one_step_episodes.terminated[0] & ~time_steps.terminated[0] & is_reward_equal).any():
        yield (
            "step_env reports the time limit as terminated, which disables bootstrapping; leave "
            "the limit to gymnax, and pass truncation_is_terminal=True if the task has a finite "
            "horizon, or wrap code written for gymnax 0.x in prl.FiveValueEnv"
        )
