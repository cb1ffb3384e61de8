"""Presets for AlphaZero."""

from purejaxrl.agents import AlphaZero
from purejaxrl.networks import ResMLP, ResNet
from purejaxrl.presets.base import PresetTable, TunedAgent

_SMALL_AGENT = AlphaZero(
    num_envs=512, num_updates=48, torso=ResMLP(128, 2, "bfloat16"), rating_period=24
)

CPU_PRESETS: PresetTable = {
    "othello": TunedAgent(
        AlphaZero(
            num_envs=1024,
            window=24,
            batch_size=1024,
            num_updates=48,
            learning_rate=2e-3,
            torso=ResMLP(256, 2, "bfloat16"),
            rating_period=64,
        ),
        10_000_000,
    ),
    "othello-6x6": TunedAgent(_SMALL_AGENT, 1_500_000),
    "pgx/connect_four": TunedAgent(
        _SMALL_AGENT.replace(sampled_plies=8, random_share=0.25), 1_500_000
    ),
}

# These are not tuned, and have not been run on an accelerator.
ACCELERATOR_PRESETS: PresetTable = {
    "othello": TunedAgent(
        AlphaZero(
            num_envs=4096,
            simulations=32,
            considered_moves=16,
            window=16,
            buffer_size=2_000_000,
            batch_size=2048,
            num_updates=96,
            learning_rate=1e-3,
            torso=ResNet(128, 6),
            rating_games=256,
        ),
        100_000_000,
    ),
}
