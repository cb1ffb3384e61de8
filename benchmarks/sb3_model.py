"""Builds a stable-baselines3 model from rl_zoo3-style settings. It does not import JAX."""

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize


def build_model(agent_name, settings, env_name, seed):
    """Returns an untrained model for the Gymnasium environment `env_name`."""
    settings = dict(settings)
    total_steps = settings.pop("n_timesteps")
    envs = make_vec_env(env_name, settings.pop("n_envs"), seed)
    if normalization := settings.pop("normalize", None):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99), **normalization)
    if noise_std := settings.pop("noise_std", None):
        settings["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, noise_std))
    annealed_names = settings.pop("annealed", ())
    for name in annealed_names:
        settings[name] = _build_linear_schedule(settings[name])
    network = settings["policy_kwargs"] = dict(settings.get("policy_kwargs", {}))
    if "activation_fn" in network:
        network["activation_fn"] = getattr(torch.nn, network["activation_fn"])
    hidden_sizes = network.get("net_arch", [256 if agent_name == "sac" else 64])
    torch.set_num_threads(2 if max(hidden_sizes) > 64 else 1)  # two slow a small network down
    model = getattr(sb3, agent_name.upper())("MlpPolicy", envs, seed=seed, device="cpu", **settings)
    # The schedules must span `total_steps`. By default they span each call to `learn`.
    update_progress = model._update_current_progress_remaining
    model._update_current_progress_remaining = lambda steps, _: update_progress(steps, total_steps)
    return model


def _build_linear_schedule(initial_value):
    return lambda remaining_fraction: initial_value * max(remaining_fraction, 0)
