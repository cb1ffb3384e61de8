"""Presets for A2C, A3C and Reinforce."""

from purejaxrl.agents import A2C, A3C, Reinforce
from purejaxrl.networks import GRU, MLP
from purejaxrl.presets.base import AgentSettings, PresetTable, TunedAgent

_ANNEALED_SETTINGS: AgentSettings = {"anneal_learning_rate": True, "torso": MLP((32, 32))}
_ANNEALED_NORMALIZED_SETTINGS: AgentSettings = _ANNEALED_SETTINGS | {"normalize_observations": True}
_RELU_TORSO = MLP((64, 64), "relu")
_PENDULUM_SETTINGS: AgentSettings = _ANNEALED_NORMALIZED_SETTINGS | {
    "gamma": 0.96,
    "entropy_coef": 0.0,
    "torso": _RELU_TORSO,
}
_MOUNTAIN_CAR_SETTINGS: AgentSettings = _ANNEALED_NORMALIZED_SETTINGS | {
    "gamma": 0.999,
    "gae_lambda": 0.99,
    "entropy_coef": 0.0,
}
_RECURRENT_A3C = A3C(
    memory=GRU(32),
    torso=MLP((32,)),
    shared_torso=True,
    learning_rate=1e-3,
    anneal_learning_rate=True,
)

A2C_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(
        A2C(**_ANNEALED_SETTINGS, num_steps=20, gae_lambda=1.0, learning_rate=1e-2), 200_000
    ),
    "Acrobot-v1": TunedAgent(
        A2C(**_ANNEALED_NORMALIZED_SETTINGS, num_steps=40, gae_lambda=0.75, learning_rate=1e-2),
        800_000,
    ),
    "Pendulum-v1": TunedAgent(
        A2C(**_PENDULUM_SETTINGS, num_steps=20, gae_lambda=0.9, learning_rate=2e-3), 700_000
    ),
    "MountainCar-v0": TunedAgent(
        A2C(
            **_ANNEALED_NORMALIZED_SETTINGS,
            num_envs=32,
            num_steps=8,
            gae_lambda=0.9,
            entropy_coef=0.003,
            learning_rate=5e-3,
            normalize_rewards=False,
        ),
        1_500_000,
    ),
    "MountainCarContinuous-v0": TunedAgent(
        A2C(**_MOUNTAIN_CAR_SETTINGS, num_envs=32, num_steps=64, learning_rate=1e-2),
        400_000,
    ),
}
A3C_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(
        A3C(**_ANNEALED_SETTINGS, num_envs=8, num_steps=40, gae_lambda=1.0, learning_rate=2e-3),
        150_000,
    ),
    "Acrobot-v1": TunedAgent(
        A3C(**_ANNEALED_NORMALIZED_SETTINGS).replace(
            num_steps=40,
            gae_lambda=0.75,
            learning_rate=1.5e-3,
            entropy_coef=0.002,
            torso=_RELU_TORSO,
        ),
        3_000_000,
    ),
    "Pendulum-v1": TunedAgent(
        A3C(**_PENDULUM_SETTINGS, num_envs=8, num_steps=40, gae_lambda=0.9, learning_rate=1e-3),
        900_000,
    ),
    "MountainCarContinuous-v0": TunedAgent(
        A3C(**_MOUNTAIN_CAR_SETTINGS, num_envs=8, num_steps=100, learning_rate=2e-3),
        300_000,
    ),
    "MemoryChain-bsuite": TunedAgent(_RECURRENT_A3C, 100_000),
    "PrisonersDilemma-v0": TunedAgent(
        _RECURRENT_A3C.replace(num_steps=30, gamma=0.95, gae_lambda=0.8),
        2_000_000,
    ),
    "Hotelling-v0": TunedAgent(
        _RECURRENT_A3C.replace(gamma=0.5, entropy_coef=0.0, torso=MLP((64,), "relu")),
        2_000_000,
    ),
}
REINFORCE_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(Reinforce(**_ANNEALED_SETTINGS, learning_rate=1e-2), 200_000),
    "Acrobot-v1": TunedAgent(
        Reinforce(**_ANNEALED_NORMALIZED_SETTINGS, num_steps=250, learning_rate=8e-3), 600_000
    ),
    "Pendulum-v1": TunedAgent(
        Reinforce(**_PENDULUM_SETTINGS, num_steps=200, learning_rate=6e-3), 700_000
    ),
}
