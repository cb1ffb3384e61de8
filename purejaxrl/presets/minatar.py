"""Presets for MinAtar, each of which trains in one or two minutes on one CPU core."""

from purejaxrl.agents import C51, DQN, PPO, PQN
from purejaxrl.networks import CNN, MLP
from purejaxrl.presets.base import AgentSettings, PresetTable, TunedAgent

_MLP_PPO = PPO(
    num_envs=64,
    num_steps=128,
    num_epochs=2,
    num_minibatches=16,
    learning_rate=5e-3,
    anneal_learning_rate=True,
    torso=MLP((64, 64), "relu"),
)
# Breakout has two initial states and deterministic transitions. An MLP memorises both trajectories
# once epsilon is so small that random actions rarely end an episode.
_BREAKOUT_SETTINGS: AgentSettings = {
    "torso": MLP((96, 96), "relu"),
    "gamma": 0.96,
    "learning_rate": 1.5e-3,
    "anneal_learning_rate": True,
    "exploration_decay": "geometric",
    "exploration_fraction": 0.5,
    "epsilon_end": 0.003,
}
_BREAKOUT_PQN = PQN(
    **_BREAKOUT_SETTINGS, num_envs=128, num_epochs=2, num_minibatches=16, q_lambda=0.75
)
_BREAKOUT_REPLAY_SETTINGS: AgentSettings = _BREAKOUT_SETTINGS | {
    "num_envs": 64,
    "n_step": 3,
    "buffer_size": 200_000,
}
_CNN_TORSO = CNN(sizes=(64,), dtype="bfloat16")
_CNN_PPO = _MLP_PPO.replace(
    torso=_CNN_TORSO,
    shared_torso=True,
    num_envs=128,
    num_steps=32,
    learning_rate=3e-3,
    normalize_rewards=True,
)
_CNN_PQN = PQN(
    torso=_CNN_TORSO,
    num_envs=64,
    num_epochs=1,
    num_minibatches=16,
    learning_rate=1.5e-3,
    anneal_learning_rate=True,
    exploration_fraction=0.1,
    epsilon_end=0.01,
)

PPO_PRESETS: PresetTable = {
    "Breakout-MinAtar": TunedAgent(_MLP_PPO, 4_000_000),
    "Asterix-MinAtar": TunedAgent(_CNN_PPO, 2_000_000),
    "Freeway-MinAtar": TunedAgent(_CNN_PPO, 2_000_000),
    "SpaceInvaders-MinAtar": TunedAgent(_MLP_PPO, 3_000_000),
    "Seaquest-MinAtar": TunedAgent(_MLP_PPO, 600_000),
}
PQN_PRESETS: PresetTable = {
    "Breakout-MinAtar": TunedAgent(_BREAKOUT_PQN, 5_000_000),
    "Asterix-MinAtar": TunedAgent(_CNN_PQN, 2_000_000),
    "Freeway-MinAtar": TunedAgent(_CNN_PQN, 2_000_000),
    "SpaceInvaders-MinAtar": TunedAgent(_CNN_PQN.replace(gamma=0.97, epsilon_end=0.003), 4_000_000),
    "Seaquest-MinAtar": TunedAgent(_CNN_PQN, 600_000),
}
DQN_PRESETS: PresetTable = {
    "Breakout-MinAtar": TunedAgent(DQN(**_BREAKOUT_REPLAY_SETTINGS), 1_500_000)
}
C51_PRESETS: PresetTable = {
    "Breakout-MinAtar": TunedAgent(C51(**_BREAKOUT_REPLAY_SETTINGS, v_min=0, v_max=8), 1_500_000)
}
