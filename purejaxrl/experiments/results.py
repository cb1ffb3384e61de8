"""`Run`: the results of an experiment, in memory or in a run directory."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from purejaxrl import plots
from purejaxrl.envs import Env
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.experiments.execution.checkpoint_kinds import (
    BEST,
    MILESTONE,
    POLICY,
    SNAPSHOT,
    STATE,
    format_kind,
)
from purejaxrl.experiments.execution.episode_log import strip_episode_log
from purejaxrl.experiments.execution.plan import RunConfig, prepare_run_config
from purejaxrl.experiments.execution.run_options import RunOptions
from purejaxrl.experiments.statistics import Estimate, compute_mean_curve, compute_mean_interval
from purejaxrl.experiments.storage.checkpoint_cache import CheckpointCache, restore_pytree
from purejaxrl.experiments.storage.metrics_table import (
    DIVERGED,
    EPISODE_FIELDS,
    UNFINISHED,
    MetricsTable,
)
from purejaxrl.experiments.storage.run_directory import RunDirectory
from purejaxrl.experiments.sweeps import SweepAxes
from purejaxrl.lazy_imports import pd, xr
from purejaxrl.matches import rating_metrics
from purejaxrl.policies.base import Policy
from purejaxrl.training import init_state_and_policy
from purejaxrl.type_aliases import JSON, PyTree, Setting
from purejaxrl.validation import validate_bool, validate_int

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALL = slice(None)


class _PlotInputs(NamedTuple):
    """The arguments of a function that plots a single run."""

    policy: Policy
    env: Env
    env_steps: np.ndarray  # [log points]
    metrics: dict[str, np.ndarray]  # each [log points]
    title: str


class Run:
    """The results of `run` or `load`. Arrays have the labelled axes `[*sweep axes, seed, ...]`.

    A method with `seed` and `**point` parameters selects one run by its seed and swept settings, as
    in `run.policy(seed=3, learning_rate=3e-4, **{"env.gravity": 9.8})`. If the sweep is a list of
    points, `point=index` also selects one.

    Attributes:
        settings: The arguments that determine the results, as JSON.
        axes: The labels of the sweep points and the seeds.
        logger_state: Strings that a logger sets in `open`. They are saved, and restored on resume.
        max_divergence_score: An upper bound on `divergence_score`. A `Study` sets it, so that all
            of its runs in an environment have the same `divergence_score`.
    """

    def __init__(
        self,
        settings: dict[str, JSON],
        metrics_table: MetricsTable,
        checkpoint_cache: CheckpointCache,
        get_point_config: Callable[[int], RunConfig],
        run_directory: RunDirectory | None,
    ) -> None:
        self.settings = settings
        self.axes = SweepAxes(**settings["axes"])
        self.logger_state: dict[str, str] = {}
        if run_directory is not None:
            self.logger_state |= run_directory.manifest["logger_state"]
        self.max_divergence_score = math.inf
        self.metrics_table = metrics_table
        self.checkpoint_cache = checkpoint_cache
        self._options = RunOptions(**settings["run_options"])
        self._get_point_config = get_point_config
        self._run_directory = run_directory

    def __repr__(self) -> str:
        return f"Run of {self.title}\n{self.summary().to_string(float_format='{:.4g}'.format)}"

    @property
    def directory(self) -> Path | None:
        """The path of the run directory, or None if the results are only in memory."""
        return self._run_directory.path if self._run_directory else None

    @property
    def title(self) -> str:
        """The names of the agent and the environment, such as "PPO on CartPole-v1"."""
        agent, env = self.settings["agent"], self.settings["env"]
        env_name = env.get("name") or env.get("fields", {}).get("name", env["type"])
        return f"{agent['type'].rpartition('.')[2]} on {env_name}"

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics that the agent logs."""
        return self.metrics_table.metric_names.tolist()

    @property
    def opponents(self) -> list[str]:
        """The fixed players that the agent was rated against, if it plays a game."""
        return rating_metrics.list_opponents(self.metric_names)

    @property
    def main_metric(self) -> str:
        """The metric that `plot` shows by default."""
        return rating_metrics.select_plot_metric(self.metric_names)

    @property
    def metrics(self) -> xr.Dataset:
        """The `[*sweep axes, seed, env_steps]` metrics.

        Each value is the mean since the previous log point, or NaN after the run stopped.
        """
        variables = {
            name: self.axes.to_data_array(values, env_steps=self.metrics_table.log_env_steps)
            for name, values in self._get_metrics(_ALL, _ALL).items()
        }
        return xr.Dataset(variables)

    @property
    def scores(self) -> xr.DataArray:
        """The `[*sweep axes, seed]` mean returns of the final greedy policies; NaN if diverged."""
        return self._to_data_array("score", self.metrics_table.scores)

    @property
    def imputed_scores(self) -> xr.DataArray:
        """`scores`, with `divergence_score` for each run that diverged. Statistics use these."""
        return self._to_data_array("score", self._impute_scores())

    @property
    def divergence_score(self) -> float:
        """The lowest finite return that any run of the experiment scored or logged."""
        scores = self.metrics_table.scores
        is_game = "name" in self.settings["env"]
        if is_game:  # a score is a fraction of the points, which self-play returns are not
            logged_returns = np.zeros(1)
        else:
            logged_returns = self.metrics_table.compute_metrics(_ALL, _ALL).get(
                "episode_return", scores
            )
        returns = np.concatenate([scores, logged_returns.ravel(), [self.max_divergence_score]])
        return float(np.fmin.reduce(np.where(np.isfinite(returns), returns, np.nan)))

    @property
    def status(self) -> xr.DataArray:
        """The `[*sweep axes, seed]` statuses.

        Each is "finished", "diverged", "target_return", "max_episodes" or "unfinished".
        """
        return self._to_data_array("status", self._compute_statuses())

    @property
    def diverged(self) -> xr.DataArray:
        """The `[*sweep axes, seed]` mask of the runs whose policy or score is NaN or infinite."""
        return (self.status == DIVERGED).rename("diverged")

    @property
    def env_steps(self) -> xr.DataArray:
        """The `[*sweep axes, seed]` numbers of environment steps that the runs have taken."""
        return self._to_data_array(
            "steps", self.metrics_table.iterations * self.metrics_table.steps_per_iteration
        )

    @property
    def episodes(self) -> pd.DataFrame:
        """Up to `episode_log` of each run's latest training episodes.

        The index has the swept settings and `seed`. The columns are `env_steps` at the end of the
        episode, the index `env` of its environment, `return` and `length`.
        """
        episodes = self.metrics_table.episodes
        run_indices, episode_indices = np.nonzero(~np.isnan(episodes[..., 0]))
        index = self._make_index(run_indices)
        table = pd.DataFrame(episodes[run_indices, episode_indices], index, EPISODE_FIELDS)
        return table.astype({name: int for name in EPISODE_FIELDS if name != "return"})

    @property
    def snapshots(self) -> list[int]:
        """The step counts at which `snapshot_every` keeps a policy."""
        return [
            int(env_steps)
            for log_index, env_steps in enumerate(self.metrics_table.log_env_steps)
            if self.metrics_table.crosses_interval(self._options.snapshot_every, log_index)
        ]

    def summary(self) -> pd.DataFrame:
        """Summarizes the `imputed_scores` of each sweep point over its seeds.

        Returns:
            One row for each sweep point. `score` is the mean, and `low` and `high` bound Student's
            95% interval. `seeds`, `diverged` and `unfinished` count runs.
        """
        index = self._make_index(np.arange(0, self.axes.run_count, len(self.axes.seeds)))
        index = index.droplevel("seed") if index.nlevels > 1 else pd.Index([self.title])
        return pd.DataFrame(self.compute_summary_columns(), index)

    def compute_summary_columns(self) -> dict[str, np.ndarray]:
        """Returns the `[sweep points]` columns of `summary`, without importing pandas."""
        shape = -1, len(self.axes.seeds)
        statuses = self._compute_statuses().reshape(shape)
        score, low, high = compute_mean_interval(self._impute_scores().reshape(shape))
        columns = {"score": score, "low": low, "high": high, "seeds": np.full(len(score), shape[1])}
        return columns | {name: (statuses == name).sum(axis=1) for name in (DIVERGED, UNFINISHED)}

    def table(self, mask: np.ndarray | None = None) -> pd.DataFrame:
        """Returns the metrics as a table.

        Args:
            mask: `bool[runs, log points]`, the rows to include. The default is every log point
                that a run has completed.

        Returns:
            One column for each metric, indexed by the swept settings, `seed` and `env_steps`.
        """
        run_indices, log_indices = np.nonzero(
            self.metrics_table.is_complete if mask is None else mask
        )
        index = self._make_index(
            run_indices, env_steps=self.metrics_table.log_env_steps[log_indices]
        )
        return pd.DataFrame(self._get_metrics(run_indices, log_indices), index)

    def setup(self, **point: Setting) -> RunConfig:
        """Returns the configuration of one sweep point.

        Args:
            **point: The swept settings.

        Returns:
            The named tuple `(agent, env)`.

        Raises:
            ConfigError: If `point` does not select exactly one sweep point, or if a loaded run has
                a user-defined agent or environment that was not passed to `load`.
        """
        return self._get_config(self.axes.find_run(None, point))

    def policy(
        self,
        seed: int | None = None,
        *,
        best: bool = False,
        snapshot: float | None = None,
        **point: Setting,
    ) -> Policy:
        """Returns a policy of one run, by default its latest.

        Args:
            seed: The run's seed. The default is the first.
            best: Select the policy with the highest evaluation return. Without `eval_every`, that
                is the final policy.
            snapshot: Select the first of `snapshots` at or after this step count.
            **point: The run's swept settings.

        Returns:
            The policy, on the default device.

        Raises:
            ConfigError: If the arguments do not select exactly one run, if both `best` and
                `snapshot` are set, or if the run has no such policy.
        """
        run_index = self.axes.find_run(seed, point)
        if validate_bool("best", best) and snapshot is not None:
            raise ConfigError("best and snapshot select different policies; pass only one")
        if best:
            is_final = not self._options.eval_every and np.isfinite(
                self.metrics_table.scores[run_index]
            )
            kind = POLICY if is_final else BEST
            return self._load_checkpoint(kind, run_index, "best policy: it has not been evaluated")
        if snapshot is None:
            return self._load_checkpoint(POLICY, run_index, "policy: it has not started")
        min_steps = validate_int("snapshot", snapshot, 0)
        env_steps = next((steps for steps in self.snapshots if steps >= min_steps), min_steps)
        description = f"snapshot at {snapshot}; snapshots are taken at {self.snapshots}"
        return self._load_checkpoint(format_kind(SNAPSHOT, env_steps), run_index, description)

    def state(self, seed: int | None = None, **point: Setting) -> PyTree:
        """Returns the latest training state of one run.

        Args:
            seed: The run's seed. The default is the first.
            **point: The run's swept settings.

        Returns:
            An instance of the agent's state class, which `prl.train(..., state=)` resumes from.

        Raises:
            ConfigError: If the arguments do not select exactly one run, or its state was not kept.
        """
        description = (
            "training state. States are not kept in memory when the runs do not all fit at once "
            "(see max_parallel) or span several processes. Pass directory= to prl.run to save them"
        )
        return self._load_checkpoint(STATE, self.axes.find_run(seed, point), description)

    def accepted(self, seed: int | None = None, **point: Setting) -> dict[int, Policy]:
        """Returns the milestone policies of one run, such as the networks that gating accepted.

        Args:
            seed: The run's seed. The default is the first.
            **point: The run's swept settings.

        Returns:
            By step count, the initial policy and the policy at each increase of
            `Agent.count_milestones`. It is empty if the agent has no `milestone_period`.

        Raises:
            ConfigError: If the arguments do not select exactly one run.
        """
        run_index = self.axes.find_run(seed, point)
        kinds = (kind.partition("-") for kind in self.checkpoint_cache.list_kinds(run_index))
        step_counts = sorted(int(steps) for prefix, _, steps in kinds if prefix == MILESTONE)
        return {
            steps: self._load_checkpoint(format_kind(MILESTONE, steps), run_index, "such milestone")
            for steps in step_counts
        }

    def compute_curves(
        self, metric: str = "episode_return", smoothing: int = 1
    ) -> dict[str, plots.Band]:
        """Computes the learning curves that `plot` shows.

        Args:
            metric: The name of a metric, or `main_metric`.
            smoothing: The window of the moving average, in log points.

        Returns:
            By legend label, the `[log points]` mean over seeds with its 95% interval.

        Raises:
            ConfigError: If there is no metric named `metric`, or `smoothing` is less than 1.
        """
        return {
            label + source.label_suffix: plots.Band(
                self.metrics_table.log_env_steps, *map(source.transform, estimate)
            )
            for source in rating_metrics.list_curve_sources(metric, self.metric_names)
            for label, estimate in self._estimate_mean_curves(source.metric, smoothing).items()
        }

    def plot(self, metric: str | None = None, *, smoothing: int = 1) -> "Figure":
        """Plots the learning curve of each sweep point, with its 95% interval over seeds.

        Args:
            metric: The name of a metric. The default is "episode_return", or for a game "elo", the
                rating difference to each of `opponents`.
            smoothing: The window of the moving average, in log points.

        Returns:
            A matplotlib figure.

        Raises:
            ConfigError: If there is no metric named `metric`, or `smoothing` is less than 1.
        """
        metric = metric or self.main_metric
        return plots.plot_curves({self.title: self.compute_curves(metric, smoothing)}, metric)

    def plot_sweep(self) -> "Figure":
        """Plots the mean score of each sweep point.

        Returns:
            A matplotlib figure: a heat map for a grid of two or more settings, and otherwise each
            point's 95% interval.
        """
        summary = self.summary()
        if not self.axes.grid or len(self.axes.labels) < 2:
            names = map(self.axes.format_point, range(len(summary)))
            rows = dict(zip(names, summary[["score", "low", "high"]].to_numpy(), strict=True))
            return plots.plot_intervals(rows, "score", self.title)
        shape = [len(labels) for labels in self.axes.labels.values()]
        scores = summary["score"].to_numpy().reshape(shape)
        diverged_counts = summary[DIVERGED].to_numpy().reshape(shape)
        labels = {name: list(texts.values()) for name, texts in self.axes.label_texts.items()}
        return plots.plot_heat_map(scores, diverged_counts, labels, self.title)

    def plot_dilemma(
        self,
        seed: int | None = None,
        *,
        best: bool = False,
        snapshot: float | None = None,
        **point: Setting,
    ) -> "Figure":
        """Plots one prisoner's dilemma run: its training metrics, and games of one of its policies.

        Args:
            seed: The run's seed. The default is the first.
            best: Use the best policy, as in `policy`.
            snapshot: Use a snapshot, as in `policy`.
            **point: The run's swept settings.

        Returns:
            A matplotlib figure.

        Raises:
            ConfigError: If `policy` would, or the environment is not a prisoner's dilemma.
        """
        return plots.plot_dilemma(*self._get_plot_inputs(seed, best, snapshot, point))

    def _get_plot_inputs(
        self, seed: int | None, best: bool, snapshot: float | None, point: Mapping[str, Setting]
    ) -> _PlotInputs:
        run_index = self.axes.find_run(seed, point)
        point_text = self.axes.format_point(self.axes.get_point_index(run_index))
        title_parts = [self.title, point_text, f"seed {self.axes.get_seed(run_index)}"]
        if best or snapshot is not None:
            title_parts.append("best policy" if best else f"snapshot at {snapshot}")
        metrics = self._get_metrics(slice(run_index, run_index + 1), _ALL)
        return _PlotInputs(
            policy=self.policy(seed, best=best, snapshot=snapshot, **point),
            env=self._get_config(run_index).env,
            env_steps=self.metrics_table.log_env_steps,
            metrics={name: values[0] for name, values in metrics.items()},
            title=", ".join(filter(None, title_parts)),
        )

    def _estimate_mean_curves(self, metric: str, smoothing: int) -> dict[str, Estimate]:
        """Returns the mean curve of a logged metric for each sweep point, by legend label."""
        metrics = self._get_metrics(_ALL, _ALL)
        shape = len(self.axes.points), len(self.axes.seeds), -1
        values = metrics[resolve_name("metric", metric, metrics)].reshape(shape)
        is_unfinished = self.metrics_table.status == UNFINISHED
        is_pending = (~self.metrics_table.is_complete & is_unfinished[:, None]).reshape(shape)
        window_size = validate_int("smoothing", smoothing)
        curves = {}
        for index, diverged_count in enumerate(self.summary()[DIVERGED]):
            label = self.axes.format_point(index)
            if diverged_count:
                label += f" ({diverged_count} diverged)"
            curves[label] = compute_mean_curve(values[index], is_pending[index], window_size)
        return curves

    def _get_metrics(
        self, run_indices: np.ndarray | slice, log_indices: np.ndarray | slice
    ) -> dict[str, np.ndarray]:
        """Returns each metric at `[run_indices, log_indices]`, by its name in `metrics`."""
        metrics = self.metrics_table.compute_metrics(run_indices, log_indices)
        if not self._options.eval_every:
            del metrics["eval_return"]
        # A metric may have the name of an axis, as a swept `learning_rate` does.
        axis_names = {*self.axes.labels, "seed", "point", "env_steps"}
        return {
            f"metric/{name}" if name in axis_names else name: values
            for name, values in metrics.items()
        }

    def _compute_statuses(self) -> np.ndarray:
        statuses = np.where(self.metrics_table.awaits_score, UNFINISHED, self.metrics_table.status)
        is_scored = (statuses != UNFINISHED) & (self._options.eval_episodes > 0)
        return np.where(is_scored & ~np.isfinite(self.metrics_table.scores), DIVERGED, statuses)

    def _impute_scores(self) -> np.ndarray:
        is_imputed = (self._compute_statuses() == DIVERGED) & (self._options.eval_episodes > 0)
        return np.where(is_imputed, self.divergence_score, self.metrics_table.scores)

    def _to_data_array(self, name: str, values: np.ndarray) -> xr.DataArray:
        return self.axes.to_data_array(values.copy()).rename(name)

    def _make_index(self, run_indices: np.ndarray, **extra_levels: np.ndarray) -> pd.MultiIndex:
        """Returns an index with the swept settings and the seed of each of `run_indices`."""
        point_indices, seed_indices = np.divmod(run_indices, len(self.axes.seeds))
        levels = {} if self.axes.grid else {"point": point_indices}
        for name in self.axes.labels:
            levels[name] = np.array([point[name] for point in self.axes.points])[point_indices]
        levels |= {"seed": np.array(self.axes.seeds)[seed_indices]} | extra_levels
        return pd.MultiIndex.from_arrays(list(levels.values()), names=list(levels))

    def _get_config(self, run_index: int) -> RunConfig:
        return self._get_point_config(self.axes.get_point_index(run_index))

    def _load_checkpoint(self, kind: str, run_index: int, description: str) -> PyTree:
        """Returns a state or a policy. `description` completes the error for a missing one."""
        arrays = self.checkpoint_cache.get(kind, run_index)
        if arrays is None:
            seed = self.axes.get_seed(run_index)
            raise ConfigError(f"the run with seed={seed} has no {description}")
        config = prepare_run_config(*self._get_config(run_index), self._options.episode_log)
        state_template, policy_template = init_state_and_policy.eval_shape(*config)
        tree = restore_pytree(state_template if kind == STATE else policy_template, arrays, kind)
        return jax.device_put(strip_episode_log(tree))
