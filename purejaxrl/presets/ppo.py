"""Presets for PPO."""

from purejaxrl.agents import PPO
from purejaxrl.networks import GRU, MLP
from purejaxrl.presets.base import PresetTable, TunedAgent

_ANNEALED_PPO = PPO(anneal_learning_rate=True, normalize_rewards=True, torso=MLP((32, 32)))
_NORMALIZED_PPO = _ANNEALED_PPO.replace(num_envs=32, num_minibatches=8, normalize_observations=True)

PPO_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(_ANNEALED_PPO.replace(num_envs=8, learning_rate=6e-3), 60_000),
    "Acrobot-v1": TunedAgent(
        _NORMALIZED_PPO.replace(learning_rate=1.5e-2, gae_lambda=0.8), 300_000
    ),
    "Pendulum-v1": TunedAgent(
        _NORMALIZED_PPO.replace(
            gamma=0.97,
            gae_lambda=0.9,
            entropy_coef=0.0,
            learning_rate=2e-3,
            torso=MLP((64, 64), "relu"),
        ),
        250_000,
    ),
    # With unnormalised rewards the initial values are optimistic and decrease slowly, which
    # encourages exploration.
    "MountainCar-v0": TunedAgent(
        _NORMALIZED_PPO.replace(
            num_envs=64,
            num_steps=16,
            num_epochs=2,
            num_minibatches=4,
            normalize_rewards=False,
            gae_lambda=0.9,
            entropy_coef=0.02,
            learning_rate=7e-3,
        ),
        1_400_000,
    ),
    "MountainCarContinuous-v0": TunedAgent(
        _NORMALIZED_PPO.replace(gamma=0.999, gae_lambda=0.99, entropy_coef=0.0, learning_rate=6e-3),
        150_000,
    ),
    "brax/inverted_pendulum": TunedAgent(
        _NORMALIZED_PPO.replace(
            num_envs=64, num_steps=32, entropy_coef=0.0, learning_rate=2e-3, torso=MLP()
        ),
        150_000,
    ),
    "MemoryChain-bsuite": TunedAgent(
        _NORMALIZED_PPO.replace(
            num_steps=32, num_minibatches=4, learning_rate=3e-3, memory=GRU(32), torso=MLP((32,))
        ),
        100_000,
    ),
}
