"""Presets for DDPG, TD3 and SAC."""

from purejaxrl.agents import DDPG, SAC, TD3
from purejaxrl.networks import MLP
from purejaxrl.presets.base import AgentSettings, PresetTable, TunedAgent

_COMMON_SETTINGS: AgentSettings = {
    "batch_size": 64,
    "anneal_learning_rate": True,
    "target_tau": 0.03,
}
_PENDULUM_SETTINGS: AgentSettings = _COMMON_SETTINGS | {
    "num_envs": 8,
    "num_updates": 4,
    "learning_starts": 400,
    "buffer_size": 20_000,
    "gamma": 0.98,
    "n_step": 2,
}
# With uncorrelated noise the car rarely reaches the goal, and zero action then maximises reward.
_MOUNTAIN_CAR_SETTINGS: AgentSettings = _COMMON_SETTINGS | {
    "noise_correlation": 0.9,
    "num_envs": 16,
    "learning_starts": 8000,
    "n_step": 4,
    "normalize_observations": True,
    "torso": MLP((32, 32), "relu"),
}
_MOUNTAIN_CAR_NOISE_SETTINGS: AgentSettings = _MOUNTAIN_CAR_SETTINGS | {
    "exploration_noise": 0.4,
    "critic_learning_rate": 5e-3,
}

DDPG_PRESETS: PresetTable = {
    "Pendulum-v1": TunedAgent(
        DDPG(**_PENDULUM_SETTINGS, learning_rate=4e-3, critic_learning_rate=1e-2), 12_000
    ),
    "MountainCarContinuous-v0": TunedAgent(DDPG(**_MOUNTAIN_CAR_NOISE_SETTINGS), 50_000),
}
TD3_PRESETS: PresetTable = {
    "Pendulum-v1": TunedAgent(TD3(**_PENDULUM_SETTINGS, learning_rate=7e-3), 12_000),
    "MountainCarContinuous-v0": TunedAgent(
        TD3(**_MOUNTAIN_CAR_NOISE_SETTINGS, learning_rate=2e-3), 50_000
    ),
}
SAC_PRESETS: PresetTable = {
    "Pendulum-v1": TunedAgent(SAC(**_PENDULUM_SETTINGS, learning_rate=1e-2), 12_000),
    "MountainCarContinuous-v0": TunedAgent(
        SAC(**_MOUNTAIN_CAR_SETTINGS, gamma=0.999, temperature=0.1, learning_rate=2e-3).replace(
            n_step=8
        ),
        50_000,
    ),
}
