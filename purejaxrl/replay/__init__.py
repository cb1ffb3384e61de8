"""Replay buffers that stay on the device.

Axis letters: `N` is the capacity, `T` counts time steps, and `B` environments or examples.
"""

from purejaxrl.replay.base import ReplayBuffer, Transitions
from purejaxrl.replay.best_episodes import BestEpisodeReplayBuffer
from purejaxrl.replay.circular_buffer import CircularReplayBuffer
from purejaxrl.replay.priorities import SumTreePriorities
from purejaxrl.replay.self_play_buffer import Examples, SelfPlayBuffer
from purejaxrl.replay.truncation import get_truncation_interval

__all__ = [
    "BestEpisodeReplayBuffer",
    "CircularReplayBuffer",
    "Examples",
    "ReplayBuffer",
    "SelfPlayBuffer",
    "SumTreePriorities",
    "Transitions",
    "get_truncation_interval",
]
