"""Presets for DQN, C51, PQN and Q-learning."""

from purejaxrl.agents import C51, DQN, PQN, QLearning
from purejaxrl.networks import CNN, MLP
from purejaxrl.presets.base import AgentSettings, PresetTable, TunedAgent

_ANNEALED_NORMALIZED_SETTINGS: AgentSettings = {
    "anneal_learning_rate": True,
    "normalize_observations": True,
}
_REPLAY_SETTINGS: AgentSettings = _ANNEALED_NORMALIZED_SETTINGS | {
    "num_envs": 16,
    "n_step": 4,
    "epsilon_end": 0.02,
    "buffer_size": 200_000,
}
# On Acrobot, applying torque in the direction of the velocity returns -83. Softmax exploration
# keeps sampling actions with nearly equal values, which finds better policies.
_SOFTMAX_SETTINGS: AgentSettings = {
    "num_envs": 64,
    "exploration": "softmax",
    "exploration_fraction": 1.0,
}
_SMALL_REPLAY_SETTINGS: AgentSettings = _REPLAY_SETTINGS | {
    "torso": MLP((32, 32), "relu"),
    "n_step": 8,
    "batch_size": 64,
    "learning_starts": 1000,
    "buffer_size": 100_000,
    "learning_rate": 8e-3,
}
_CNN_C51 = C51(
    torso=CNN(),
    num_envs=32,
    batch_size=64,
    n_step=3,
    learning_rate=2e-3,
    anneal_learning_rate=True,
    epsilon_end=0.01,
)

DQN_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(
        DQN(**_SMALL_REPLAY_SETTINGS, target_period=30).replace(learning_rate=5e-3), 80_000
    ),
    "Acrobot-v1": TunedAgent(
        DQN(**_REPLAY_SETTINGS | _SOFTMAX_SETTINGS).replace(
            n_step=3,
            batch_size=256,
            learning_rate=1e-2,
            target_period=20,
            dueling=True,
            temperature=0.4,
            temperature_end=0.2,
        ),
        1_500_000,
    ),
    # The initial values are optimistic and decrease slowly, which encourages exploration.
    "MountainCar-v0": TunedAgent(
        DQN(**_REPLAY_SETTINGS).replace(
            num_envs=32,
            gamma=0.997,
            learning_rate=3e-3,
            target_period=300,
            exploration_fraction=0.02,
            epsilon_end=0.01,
        ),
        1_000_000,
    ),
}
C51_PRESETS: PresetTable = {
    "CartPole-v1": TunedAgent(
        C51(**_SMALL_REPLAY_SETTINGS, num_atoms=21, target_period=40), 90_000
    ),
    "Acrobot-v1": TunedAgent(
        C51(**_REPLAY_SETTINGS | _SOFTMAX_SETTINGS).replace(
            n_step=6,
            batch_size=256,
            buffer_size=100_000,
            learning_rate=4e-3,
            target_period=50,
            temperature=0.4,
            temperature_end=0.15,
        ),
        2_500_000,
    ),
    "MountainCar-v0": TunedAgent(
        C51(**_SMALL_REPLAY_SETTINGS, num_atoms=21, target_period=120), 200_000
    ),
    "Catch-bsuite": TunedAgent(_CNN_C51, 50_000),
}
PQN_PRESETS: PresetTable = {
    # With a lower `epsilon_end` the batches contain no terminations, and some seeds then forget
    # how to avoid them.
    "CartPole-v1": TunedAgent(
        PQN(
            **_ANNEALED_NORMALIZED_SETTINGS,
            num_envs=64,
            num_epochs=2,
            q_lambda=0.95,
            epsilon_end=0.6,
        ).replace(learning_rate=2.5e-2, torso=MLP((32, 32), "relu")),
        600_000,
    ),
    "Acrobot-v1": TunedAgent(
        PQN(**_ANNEALED_NORMALIZED_SETTINGS | _SOFTMAX_SETTINGS).replace(
            num_epochs=2,
            num_minibatches=16,
            q_lambda=0.8,
            learning_rate=8e-3,
            dueling=True,
            temperature=0.6,
            temperature_end=0.2,
        ),
        2_500_000,
    ),
}
Q_LEARNING_PRESETS: PresetTable = {
    "CliffWalking-v0": TunedAgent(QLearning(learning_rate_decay=0.0, epsilon_end=0.3), 200_000),
    "FrozenLake-misc": TunedAgent(QLearning(num_envs=64, epsilon_end=0.5), 5_000_000),
}
