"""The equivalents of CleanRL's, stable-baselines3's and rejax's settings, for error messages.

The closest spelling is often another setting: `target_kl` is `max_kl`, not `kl_target`.
"""

from collections.abc import Callable, Collection

from purejaxrl.errors import ConfigError

# Foreign names, and their possible equivalents. The first one that the agent has is suggested.
_NAME_TABLE = {
    "lr policy_lr": "learning_rate",
    "q_lr": "critic_learning_rate",
    "anneal_lr lr_schedule": "anneal_learning_rate",
    "n_envs": "num_envs",
    "n_steps": "n_step num_steps",
    "train_freq train_frequency": "num_steps",
    "n_epochs update_epochs": "num_epochs num_updates",
    "gradient_steps num_epochs": "num_updates",
    "batch_size minibatch_size": "num_minibatches batch_size",
    "clip_coef clip_range": "clip_eps",
    "clip_vloss clip_range_vf": "value_clip_eps",
    "ent_coef": "entropy_coef",
    "vf_coef": "value_coef",
    "target_kl": "max_kl",
    "norm_adv normalize_advantage": "normalize_advantages",
    "norm_obs": "normalize_observations",
    "norm_reward": "normalize_rewards",
    "td_lambda gae_lambda": "q_lambda",
    "policy policy_kwargs agent_kwargs net_arch activation_fn features_extractor_class": "torso",
    "share_features_extractor": "shared_torso",
    "lstm_hidden_size": "memory",
    "optimizer_class optimizer_kwargs use_rms_prop rms_prop_eps": "optimizer",
    "fill_buffer": "learning_starts",
    "tau polyak": "target_tau",
    "target_network_frequency target_update_interval target_update_freq": "target_period",
    "start_e eps_start exploration_initial_eps": "epsilon_start",
    "end_e eps_end exploration_final_eps": "epsilon_end",
    "n_atoms": "num_atoms",
    "prioritized_replay_alpha": "priority_exponent",
    "prioritized_replay_beta": "importance_exponent",
    "n_critics": "num_critics",
    "action_noise": "exploration_noise",
    "policy_noise target_policy_noise": "target_noise",
    "noise_clip": "target_noise_clip",
    "policy_frequency": "policy_delay",
    "autotune": "learn_temperature",
    # Settings that have the same name here, in the agents that have them.
    "buffer_size learning_starts exploration_fraction num_minibatches max_grad_norm gamma "
    "q_lambda v_min v_max n_step exploration_noise policy_delay target_noise_clip "
    "target_entropy": "",
    # Settings that no agent has.
    "use_sde sde_sample_freq use_sde_at_warmup log_std_init ortho_init optimize_memory_usage "
    "replay_buffer_class replay_buffer_kwargs rollout_buffer_class rollout_buffer_kwargs "
    "prioritized_replay_eps stats_window_size num_iterations torch_deterministic cuda device "
    "capture_video env_id exp_name wandb_entity upload_model hf_entity": "",
}
_EQUIVALENTS = {
    name: fields.split() for names, fields in _NAME_TABLE.items() for name in names.split()
}
# In SAC these are the entropy coefficient. A value-based agent's `temperature` is unrelated.
_SAC_TEMPERATURE_NAMES = ("ent_coef", "alpha")
# Arguments of `run`, which are flags but not fields.
_RUN_ARGUMENTS = {
    "total_timesteps": "env_steps",
    "seed": "seeds",
    "save_model": "directory",
    "verbose": "progress",
    "progress_bar": "progress",
}
_LOGGER_FLAGS = {"tensorboard_log": "tensorboard", "track": "wandb", "wandb_project_name": "wandb"}
# Hints for the equivalents whose value must be converted.
_CONVERSION_HINTS = {
    ("batch_size", "num_minibatches"): "It is num_envs * num_steps / minibatch size.",
    ("minibatch_size", "num_minibatches"): "It is num_envs * num_steps / minibatch size.",
    ("vf_coef", "value_coef"): "Use CleanRL's value, or twice that of stable-baselines3.",
    ("clip_vloss", "value_clip_eps"): "It is the clip range, or None for no clipping.",
    ("polyak", "target_tau"): "It is 1 - polyak.",
    ("train_freq", "num_steps"): "It counts the steps of each of num_envs.",
    ("train_frequency", "num_steps"): "It counts the steps of each of num_envs.",
    ("target_network_frequency", "target_period"): "It counts gradient steps.",
    ("target_update_interval", "target_period"): "It counts gradient steps.",
    ("target_update_freq", "target_period"): "It counts gradient steps.",
}


def reject_foreign_name(
    kind: str, name: str, known: Collection[str], format_name: Callable[[str], str] = str
) -> None:
    """Raises `ConfigError` if the unknown `name` is another library's, and otherwise returns.

    Args:
        kind: The kind of name, such as "PPO field".
        name: The name, with underscores.
        known: The valid names of that kind.
        format_name: Formats a name as the user types it, for example as a flag.
    """
    key, prefix = name.casefold(), f"unknown {kind} {format_name(name)!r}"
    if key in known:
        return
    if key in _SAC_TEMPERATURE_NAMES and "learn_temperature" in known:
        candidates = ["temperature"]
    elif key in _EQUIVALENTS or key in _SAC_TEMPERATURE_NAMES:
        candidates = _EQUIVALENTS.get(key, [])
    elif option := (_RUN_ARGUMENTS | _LOGGER_FLAGS).get(key):
        if option not in known:
            argument = _RUN_ARGUMENTS.get(key, "loggers")
            raise ConfigError(f"{prefix}; its equivalent is the argument {argument!r} of prl.run")
        candidates = [option]
    else:
        return
    if match := next((candidate for candidate in candidates if candidate in known), None):
        hint = _CONVERSION_HINTS.get((key, match), "")
        raise ConfigError(f"{prefix}; did you mean {format_name(match)!r}? {hint}".rstrip())
    raise ConfigError(f"{prefix}; there is no equivalent {kind}")
