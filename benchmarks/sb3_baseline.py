"""Trains stable-baselines3 incrementally, on Gymnasium's version of an environment."""

import time

import jax
import numpy as np
from sb3_model import build_model

from purejaxrl.envs import Discrete

# The model in training and its observation normalizer. They are global so that one compiled
# evaluation serves every model.
_ACTIVE_MODEL = {}


def train_incrementally(agent_name, settings, env, seed, evaluation_steps):
    """Trains up to each step count in `evaluation_steps`.

    Yields:
        The cumulative training seconds, the actual step count, and a function that maps
        `(params, observation)` to the model's greedy action.
    """
    model = build_model(agent_name, settings, env.name, seed)
    normalizer = model.get_vec_normalize_env()
    _ACTIVE_MODEL.update(
        model=model, normalize=normalizer.normalize_obs if normalizer else np.asarray
    )
    is_discrete = isinstance(env.action_space, Discrete)
    select_action = _select_discrete_action if is_discrete else _select_box_action

    seconds = 0.0
    for env_steps in evaluation_steps:
        if settings.get("annealed") and model.num_timesteps >= settings["n_timesteps"]:
            return
        if env_steps > model.num_timesteps:
            start_time = time.perf_counter()
            model.learn(env_steps - model.num_timesteps, reset_num_timesteps=False)
            seconds += time.perf_counter() - start_time
            yield seconds, model.num_timesteps, select_action


def _build_action_selector(shape, dtype):
    """Returns a traceable function that calls the active model for a greedy action."""

    def predict_actions(observations):
        observations = _ACTIVE_MODEL["normalize"](np.asarray(observations))
        actions, _ = _ACTIVE_MODEL["model"].predict(observations, deterministic=True)
        return actions.astype(dtype)

    def select_action(params, observation):
        shape_dtype = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(
            predict_actions, shape_dtype, observation, vmap_method="broadcast_all"
        )

    return select_action


_select_discrete_action = _build_action_selector((), np.int32)
_select_box_action = _build_action_selector((1,), np.float32)
