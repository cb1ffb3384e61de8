"""The metrics, scores and progress of an experiment's runs, as host arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from purejaxrl.errors import ConfigError
from purejaxrl.training import compute_log_iterations, compute_metric_means

UNFINISHED, FINISHED, DIVERGED = "unfinished", "finished", "diverged"

type Index = np.ndarray | slice | int

# The columns of the episode log.
EPISODE_FIELDS = ("env_steps", "env", "return", "length")


@dataclasses.dataclass
class MetricsTable:
    """The results so far of `R` runs, with `P` log points and `M` metrics.

    Threads write to it concurrently, each to the rows of different runs.

    Attributes:
        log_env_steps: `[P]`, the nominal environment steps at each log point.
        steps_per_iteration: `[R]`, the environment steps in one iteration.
        log_iterations: `[R, P + 1]`, the iteration count at the start and at each log point.
        iterations: `[R]`, the number of completed iterations.
        status: `[R]`, `UNFINISHED`, `FINISHED`, `DIVERGED` or the name of a stopping criterion.
        metric_names: `[M]`, the name of each metric.
        metric_accumulators: `[R, P, M, 2]`, each metric's total and count since the previous
            log point.
        eval_return: `[R, P]`, the periodic evaluations, NaN where there was none.
        scores: `[R]`, the final evaluations.
        best_scores: `[R]`, the highest return in any evaluation.
        episodes: `[R, episode_log, len(EPISODE_FIELDS)]`, the episode log, padded with NaN.
        accumulator_remainders: `[R, M, 2]`, the rounding error of the accumulators of the
            log point in progress.
        awaits_evaluation: `bool[R]`, whether the run is at a log point whose evaluation and
            stopping criteria are pending.
        awaits_score: `bool[R]`, whether the run has ended or paused with its final evaluation
            pending.
    """

    log_env_steps: np.ndarray
    steps_per_iteration: np.ndarray
    log_iterations: np.ndarray
    iterations: np.ndarray
    status: np.ndarray
    metric_names: np.ndarray
    metric_accumulators: np.ndarray
    eval_return: np.ndarray
    scores: np.ndarray
    best_scores: np.ndarray
    episodes: np.ndarray
    accumulator_remainders: np.ndarray
    awaits_evaluation: np.ndarray
    awaits_score: np.ndarray

    @classmethod
    def create(
        cls,
        steps_per_iteration: np.ndarray,
        metric_names: list[str],
        env_steps: int,
        log_points: int,
        episode_log: int,
    ) -> Self:
        """Returns the table of runs that have not started, with a budget of `env_steps` each."""
        table = cls._make_empty(steps_per_iteration, metric_names, episode_log)
        return table.extend_budget(env_steps, log_points)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns the table that `to_arrays` stored. A missing array has its initial value."""
        empty = cls._make_empty(arrays["steps_per_iteration"], arrays["metric_names"].tolist(), 0)
        return cls(*(arrays.get(key, default) for key, default in empty.to_arrays().items()))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields by name, which are the keys of the metrics file."""
        return dict(vars(self))

    def extend_budget(self, env_steps: int, log_points: int) -> Self:
        """Returns a table with up to `log_points` more log points, which end at `env_steps`.

        Runs with the status `FINISHED` become `UNFINISHED`.
        """
        point_count = len(self.log_env_steps)
        old_steps = int(self.log_env_steps[-1]) if point_count else 0
        added_steps, old_iterations = env_steps - old_steps, self.log_iterations[:, -1:]
        added_iterations = env_steps // self.steps_per_iteration[:, None] - old_iterations
        if added_iterations.min() < 1:
            raise ConfigError(
                f"env_steps={env_steps} adds no iteration to the saved env_steps={old_steps}"
            )
        added_count = min(log_points, int(added_iterations.min()))
        if old_steps:  # keep the spacing of the log points
            added_count = min(added_count, max(1, round(point_count * added_steps / old_steps)))
        steps = old_steps + compute_log_iterations(added_steps, added_count)[1:]
        iterations = old_iterations + compute_log_iterations(added_iterations, added_count)[:, 1:]
        padding = [(0, 0), (0, added_count)]
        return dataclasses.replace(
            self,
            log_env_steps=np.concatenate([self.log_env_steps, steps]),
            log_iterations=np.concatenate([self.log_iterations, iterations], axis=1),
            status=np.where(self.status == FINISHED, UNFINISHED, self.status),
            metric_accumulators=np.pad(self.metric_accumulators, [*padding, (0, 0), (0, 0)]),
            eval_return=np.pad(self.eval_return, padding, constant_values=np.nan),
        )

    def add_metrics(self, metric_names: list[str]) -> None:
        """Adds zeroed accumulators for those of `metric_names` that the table lacks."""
        new_names = [name for name in metric_names if name not in self.metric_names]
        padding = [(0, len(new_names)), (0, 0)]
        self.metric_names = np.array([*self.metric_names, *new_names], str)
        self.metric_accumulators = np.pad(self.metric_accumulators, [(0, 0), (0, 0), *padding])
        self.accumulator_remainders = np.pad(self.accumulator_remainders, [(0, 0), *padding])

    @property
    def is_complete(self) -> np.ndarray:
        """`bool[R, P]`, whether each log point has its final values."""
        return self._get_complete_mask(slice(None), slice(None))

    def compute_metrics(self, runs: Index, points: Index) -> dict[str, np.ndarray]:
        """Returns each metric at `[runs, points]`, with NaN at incomplete log points."""
        is_complete = self._get_complete_mask(runs, points)
        means = self.compute_partial_means(runs, points)
        iterations = np.minimum(
            self.log_iterations[:, 1:][runs, points], self._broadcast(self.iterations, runs, points)
        )
        return {name: np.where(is_complete, mean, np.nan) for name, mean in means.items()} | {
            "eval_return": self.eval_return[runs, points].copy(),
            "true_env_steps": iterations * self._broadcast(self.steps_per_iteration, runs, points),
        }

    def compute_latest_means(self, runs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each metric, `[len(runs)]`, at the log point of each run's last iteration."""
        points = (self.log_iterations[runs, 1:-1] < self.iterations[runs, None]).sum(axis=1)
        return self.compute_partial_means(runs, points)

    def compute_partial_means(self, runs: Index, points: Index) -> dict[str, np.ndarray]:
        """Returns each metric at `[runs, points]`, including the log points in progress."""
        accumulators = np.moveaxis(self.metric_accumulators[runs, points], -2, 0)
        with np.errstate(invalid="ignore", divide="ignore"):
            return compute_metric_means(
                dict(zip(self.metric_names.tolist(), accumulators, strict=True))
            )

    def get_episode_accumulators(self, runs: Index) -> np.ndarray:
        """Returns `[len(runs), P, 2]`: the total return and the number of finished episodes."""
        return self.metric_accumulators[runs][:, :, self.metric_names == "episode_return"].sum(
            axis=2
        )

    def crosses_interval(self, interval: float | None, point: int) -> bool:
        """Returns whether `point` is the first log point at or past a multiple of `interval`."""
        if interval is None:
            return False
        previous_steps = self.log_env_steps[point - 1] if point else 0
        return bool(self.log_env_steps[point] // interval > previous_steps // interval)

    @classmethod
    def _make_empty(
        cls, steps_per_iteration: np.ndarray, metric_names: list[str], episode_log: int
    ) -> Self:
        """Returns a table with no log points."""
        run_count, metric_count = len(steps_per_iteration), len(metric_names)
        return cls(
            log_env_steps=np.zeros(0, np.int64),
            steps_per_iteration=steps_per_iteration,
            log_iterations=np.zeros((run_count, 1), np.int64),
            iterations=np.zeros(run_count, np.int64),
            status=np.full(run_count, UNFINISHED, "U16"),
            metric_names=np.array(metric_names, str),
            metric_accumulators=np.zeros((run_count, 0, metric_count, 2), np.float32),
            eval_return=np.zeros((run_count, 0), np.float32),
            scores=np.full(run_count, np.nan, np.float32),
            best_scores=np.full(run_count, np.nan, np.float32),
            episodes=np.full((run_count, episode_log, len(EPISODE_FIELDS)), np.nan),
            accumulator_remainders=np.zeros((run_count, metric_count, 2), np.float32),
            awaits_evaluation=np.zeros(run_count, bool),
            awaits_score=np.zeros(run_count, bool),
        )

    def _get_complete_mask(self, runs: Index, points: Index) -> np.ndarray:
        """Returns whether each of `[runs, points]` was passed, or is where its run ended."""
        iterations = self._broadcast(self.iterations, runs, points)
        has_ended = self._broadcast(self.status, runs, points) != UNFINISHED
        is_pending = self._broadcast(self.awaits_evaluation, runs, points)
        starts, ends = (
            self.log_iterations[:, :-1][runs, points],
            self.log_iterations[:, 1:][runs, points],
        )
        return (ends <= iterations - is_pending) | ((starts < iterations) & has_ended)

    def _broadcast(self, values: np.ndarray, runs: Index, points: Index) -> np.ndarray:
        """Returns `[R]` values, repeated for each log point and indexed by `[runs, points]`."""
        return np.broadcast_to(values[:, None], self.eval_return.shape)[runs, points]
