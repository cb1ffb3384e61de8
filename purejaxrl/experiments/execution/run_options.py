"""Options for logging, evaluation and early stopping."""

import dataclasses

from purejaxrl.errors import ConfigError
from purejaxrl.evaluation import MAX_EPISODES
from purejaxrl.validation import Bounds, validate_float, validate_int

MAX_LOG_POINTS = 100_000


@dataclasses.dataclass
class RunOptions:
    """The arguments of `run` that affect its results, apart from the sweep and the budget."""

    # These defaults also apply to a saved run that lacks the option.
    log_points: int = 100
    eval_episodes: int = 128
    eval_every: float | None = None
    snapshot_every: float | None = None
    target_return: float | None = None
    max_episodes: int | None = None
    episode_log: int = 0

    def __post_init__(self) -> None:
        self.log_points = validate_int("log_points", self.log_points, maximum=MAX_LOG_POINTS)
        for name in ("eval_episodes", "episode_log"):
            setattr(self, name, validate_int(name, getattr(self, name), 0, MAX_EPISODES))
        for name in ("eval_every", "snapshot_every", "max_episodes"):
            if getattr(self, name) is not None:
                setattr(self, name, validate_int(name, getattr(self, name)))
        if self.target_return is not None:
            self.target_return = validate_float(
                "target_return", self.target_return, Bounds(allow_infinite=True)
            )
        if self.eval_every and not self.eval_episodes:
            raise ConfigError(f"eval_every={self.eval_every} requires eval_episodes >= 1, got 0")
