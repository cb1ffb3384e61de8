"""Hyperparameters of the baselines: their published values, and translations of our presets.

rejax's published values are from `configs/gymnax/` in its 0.1.3 source release, and
stable-baselines3's are from `hyperparams/` in rl_zoo3 2.9.2.
"""

# ruff: noqa: C408

import purejaxrl as prl


def _build_activation_settings(activation, *networks):
    """Returns the rejax settings that give each of `networks` this `activation`."""
    return {f"{network}_kwargs": {"activation": activation} for network in networks or ["agent"]}


_REJAX_PPO = _build_activation_settings("tanh") | dict(
    num_envs=5,
    num_steps=100,
    num_epochs=5,
    num_minibatches=5,
    learning_rate=7.5e-4,
    max_grad_norm=0.5,
)
_REJAX_DQN = dict(
    agent="DuelingQNetwork",
    batch_size=100,
    max_grad_norm=10,
    num_epochs=5,
    total_timesteps=100_000,
    exploration_fraction=0.5,
)
_REJAX_PENDULUM = dict(num_envs=1, buffer_size=10_000, normalize_observations=True)
PUBLISHED_REJAX_SETTINGS = {
    ("ppo", "CartPole-v1"): _REJAX_PPO,
    ("ppo", "Acrobot-v1"): _REJAX_PPO | dict(normalize_observations=True),
    ("ppo", "Pendulum-v1"): dict(
        num_envs=100,
        num_steps=100,
        num_epochs=10,
        num_minibatches=10,
        learning_rate=1e-3,
        max_grad_norm=10,
        gamma=0.995,
        ent_coef=0.0,
        normalize_observations=True,
    ),
    ("dqn", "CartPole-v1"): _REJAX_DQN
    | dict(num_envs=10, buffer_size=50_000, fill_buffer=5000, learning_rate=1e-3, polyak=0.98),
    ("dqn", "MountainCar-v0"): _REJAX_DQN
    | _build_activation_settings("tanh")
    | dict(
        num_envs=5,
        buffer_size=10_000,
        fill_buffer=1000,
        learning_rate=5e-3,
        target_update_freq=200,
        gamma=1.0,
    ),
    ("pqn", "CartPole-v1"): dict(
        num_envs=16,
        num_steps=128,
        num_minibatches=16,
        max_grad_norm=10,
        num_epochs=5,
        total_timesteps=524_288,
        exploration_fraction=0.5,
    ),
    ("sac", "Pendulum-v1"): _REJAX_PENDULUM
    | _build_activation_settings("swish")
    | dict(fill_buffer=256, learning_rate=0.01, polyak=0.98),
    ("td3", "Pendulum-v1"): _REJAX_PENDULUM
    | dict(fill_buffer=1000, batch_size=100, learning_rate=1e-3, polyak=0.95, max_grad_norm=100),
}
_SB3_NORMALIZATION = {"norm_obs": True, "norm_reward": True}
_SB3_DQN = dict(n_envs=1, learning_starts=1000, policy_kwargs={"net_arch": [256, 256]})
PUBLISHED_SB3_SETTINGS = {
    ("ppo", "CartPole-v1"): dict(
        n_envs=8,
        n_timesteps=1e5,
        n_steps=32,
        batch_size=256,
        gae_lambda=0.8,
        gamma=0.98,
        n_epochs=20,
        learning_rate=1e-3,
        clip_range=0.2,
        annealed=["learning_rate", "clip_range"],
    ),
    ("ppo", "Acrobot-v1"): dict(
        n_envs=16,
        n_timesteps=1e6,
        normalize=_SB3_NORMALIZATION,
        n_steps=256,
        gae_lambda=0.94,
        n_epochs=4,
    ),
    ("ppo", "Pendulum-v1"): dict(
        n_envs=4,
        n_timesteps=1e5,
        n_steps=1024,
        gamma=0.9,
        learning_rate=1e-3,
        use_sde=True,
        sde_sample_freq=4,
    ),
    ("a2c", "CartPole-v1"): dict(n_envs=8, n_timesteps=5e5),
    ("dqn", "CartPole-v1"): _SB3_DQN
    | dict(
        n_timesteps=5e4,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
    ),
    ("dqn", "MountainCar-v0"): _SB3_DQN
    | dict(
        n_timesteps=1.2e5,
        learning_rate=4e-3,
        batch_size=128,
        buffer_size=10_000,
        gamma=0.98,
        target_update_interval=600,
        train_freq=16,
        gradient_steps=8,
        exploration_fraction=0.2,
        exploration_final_eps=0.07,
    ),
    ("sac", "Pendulum-v1"): dict(n_envs=1, n_timesteps=2e4, learning_rate=1e-3),
    ("td3", "Pendulum-v1"): dict(
        n_envs=1,
        n_timesteps=2e4,
        gamma=0.98,
        buffer_size=200_000,
        learning_starts=10_000,
        noise_std=0.1,
        learning_rate=1e-3,
        policy_kwargs={"net_arch": [400, 300]},
    ),
}

# These map our field names to each baseline's. rejax has no annealing or n-step returns.
_COMMON_FIELDS = (
    "gamma learning_rate gae_lambda buffer_size batch_size policy_delay exploration_fraction"
).split()
_COMMON_NAMES = {name: name for name in _COMMON_FIELDS} | dict(
    entropy_coef="ent_coef", value_coef="vf_coef"
)
_REJAX_FIELDS = (
    "num_envs num_epochs num_minibatches max_grad_norm normalize_observations normalize_rewards "
    "clip_eps"
).split()
_REJAX_NAMES = (
    _COMMON_NAMES
    | {name: name for name in _REJAX_FIELDS}
    | dict(
        learning_starts="fill_buffer",
        num_updates="num_epochs",
        epsilon_end="eps_end",
        q_lambda="td_lambda",
    )
)
_SB3_NAMES = _COMMON_NAMES | dict(
    num_envs="n_envs",
    num_epochs="n_epochs",
    max_grad_norm="max_grad_norm",
    clip_eps="clip_range",
    learning_starts="learning_starts",
    num_updates="gradient_steps",
    n_step="n_steps",
    target_tau="tau",
    exploration_noise="noise_std",
)


def get_candidate_settings(baseline, agent_name, env_name):
    """Returns the settings to try for `baseline` by source, or `{}` if none are published."""
    published_settings, translate_agent = {
        "rejax": (PUBLISHED_REJAX_SETTINGS, _translate_to_rejax),
        "sb3": (PUBLISHED_SB3_SETTINGS, _translate_to_sb3),
    }[baseline]
    if (agent_name, env_name) not in published_settings:
        return {}
    agent, _, env_steps = prl.preset(agent_name, env_name)
    return {
        "our preset": translate_agent(agent_name, agent, env_steps),
        "published": published_settings[agent_name, env_name],
    }


def _rename_fields(agent, baseline_names):
    """Returns the fields of `agent` that are not `None`, under their `baseline_names`."""
    return {
        baseline_name: value
        for field_name, baseline_name in baseline_names.items()
        if (value := getattr(agent, field_name, None)) is not None
    }


def _compute_target_period_in_steps(agent):
    """Returns DQN's `target_period` in environment steps."""
    return agent.target_period * agent.num_envs // agent.num_updates


def _translate_to_rejax(agent_name, agent, env_steps):
    settings = _rename_fields(agent, _REJAX_NAMES) | {"total_timesteps": env_steps}
    networks = ["actor", "critic"] if agent_name == "td3" else ["agent"]
    settings |= _build_activation_settings(agent.torso.activation, *networks)
    if agent_name in ("ppo", "sac"):  # rejax's other algorithms always have hidden sizes (64, 64)
        settings["agent_kwargs"]["hidden_layer_sizes"] = agent.torso.sizes
    if agent_name == "pqn":  # rejax computes its targets from unnormalized observations
        settings["normalize_observations"] = False
    if agent_name == "td3":  # rejax's noise is in action units, and Pendulum's range is [-2, 2]
        noise_fields = ("exploration_noise", "target_noise", "target_noise_clip")
        settings |= {name: 2 * getattr(agent, name) for name in noise_fields}
    if agent_name in ("ppo", "pqn"):
        return settings | {"num_steps": agent.num_steps}
    if agent_name == "dqn":
        return settings | {
            "target_update_freq": _compute_target_period_in_steps(agent),
            "polyak": 1 - agent.target_tau,
        }
    return settings | {"polyak": (1 - agent.target_tau) ** agent.num_updates}


def _translate_to_sb3(agent_name, agent, env_steps):
    activation = {"tanh": "Tanh", "relu": "ReLU"}[agent.torso.activation]
    settings = _rename_fields(agent, _SB3_NAMES) | {
        "n_timesteps": env_steps,
        "annealed": ["learning_rate"] * agent.anneal_learning_rate,
        "policy_kwargs": {"net_arch": list(agent.torso.sizes), "activation_fn": activation},
    }
    if "vf_coef" in settings:  # stable-baselines3's value loss has no factor of 1/2
        settings["vf_coef"] /= 2
    normalize_rewards = getattr(agent, "normalize_rewards", False)
    if agent.normalize_observations or normalize_rewards:
        settings["normalize"] = {
            "norm_obs": agent.normalize_observations,
            "norm_reward": normalize_rewards,
        }
    if agent_name == "ppo":
        minibatch_size = agent.steps_per_iteration // agent.num_minibatches
        return settings | {"n_steps": agent.num_steps, "batch_size": minibatch_size}
    if agent_name == "a2c":
        return settings | {"n_steps": agent.num_steps, "use_rms_prop": False}
    if agent_name == "dqn":
        settings |= {
            "target_update_interval": _compute_target_period_in_steps(agent),
            "exploration_final_eps": agent.epsilon_end,
        }
    return settings | {"train_freq": agent.num_steps}
