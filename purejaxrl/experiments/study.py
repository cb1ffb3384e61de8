"""`Study`: the results and statistics of `compare`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from purejaxrl import plots
from purejaxrl.errors import ConfigError
from purejaxrl.experiments import statistics
from purejaxrl.experiments.results import Run
from purejaxrl.experiments.storage.metrics_table import UNFINISHED
from purejaxrl.lazy_imports import pd, xr

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_THRESHOLD_COUNT = 101


@dataclasses.dataclass(repr=False)
class Study:
    """The results of `compare`. All intervals are 95% confidence intervals over seeds.

    The statistics follow Agarwal et al. (2021), https://arxiv.org/abs/2108.13264.

    Attributes:
        runs: The `Run` of each pair, as `runs[agent_name][env_name]`.
        bounds: For each environment name, the scores that are normalized to 0 and 1.
    """

    runs: dict[str, dict[str, Run]]
    bounds: dict[str, tuple[float, float]]

    def __post_init__(self) -> None:
        # Every agent's diverged runs get the same score in an environment.
        for env_name, (low, _) in self.bounds.items():
            runs = [runs_by_env[env_name] for runs_by_env in self.runs.values()]
            min_score = float(np.fmin.reduce([low, *(run.divergence_score for run in runs)]))
            for run in runs:
                run.max_divergence_score = min_score

    def __repr__(self) -> str:
        if not self.finished:
            return "A study with unfinished runs; call compare again to resume them"
        return self.summary().to_string(float_format="{:.3f}".format)

    @property
    def finished(self) -> bool:
        """Whether every run has ended, which the statistics require."""
        return bool((self._stack_attribute("status") != UNFINISHED).all())

    @property
    def scores(self) -> xr.DataArray:
        """The `[agent, env, seed]` raw final scores, with NaN where a run diverged."""
        return self._stack_attribute("scores")

    @property
    def normalized_scores(self) -> xr.DataArray:
        """The `[agent, env, seed]` values of `(score - low) / (high - low)`.

        The scores are `Run.imputed_scores`, and `low` and `high` come from `bounds`.

        Raises:
            ConfigError: If a run is unfinished.
        """
        if not self.finished:
            raise ConfigError("some runs are unfinished; call compare again to resume them")
        lows, highs = zip(*self.bounds.values(), strict=True)
        low, high = xr.DataArray(list(lows), dims="env"), xr.DataArray(list(highs), dims="env")
        return (self._stack_attribute("imputed_scores") - low) / (high - low).where(high > low, 1)

    def summary(self) -> pd.DataFrame:
        """Summarizes each agent's scores.

        Returns:
            One row for each agent. `iqm` is the interquartile mean of its normalized scores, `low`
            and `high` bound its interval, and `diverged` counts runs. Each environment has a column
            with the mean raw score.

        Raises:
            ConfigError: If a run is unfinished.
        """
        estimates = self._estimate_interquartile_means()
        table = pd.DataFrame(estimates.values(), pd.Index(estimates, name="agent"), dtype=float)
        table.columns = ["iqm", "low", "high"]
        table["diverged"] = self._stack_attribute("diverged").sum(["env", "seed"]).values
        scores = self._stack_attribute("imputed_scores")
        for env_name in self.bounds:
            table[env_name] = scores.sel(env=env_name).mean("seed").values
        return table

    def improvement(self) -> pd.DataFrame:
        """Computes the probability of improvement for each ordered pair of agents.

        Returns:
            A table indexed by `agent` and `over`. `probability` is that of a run of `agent` scoring
            above a run of `over` on a random environment. `low` and `high` bound its interval.

        Raises:
            ConfigError: If a run is unfinished.
        """
        scores = self._get_scores_by_agent()
        pairs = list(itertools.permutations(scores, 2))
        rows = [
            statistics.compute_improvement_interval(scores[agent_name], scores[baseline_name])
            for agent_name, baseline_name in pairs
        ]
        index = pd.MultiIndex.from_tuples(pairs, names=["agent", "over"])
        return pd.DataFrame(np.reshape(rows, (-1, 3)), index, ["probability", "low", "high"])

    def profiles(self, thresholds: Sequence[float] | None = None) -> xr.Dataset:
        """Computes each agent's performance profile.

        Args:
            thresholds: Normalized scores. The default is 101 evenly spaced values that cover
                [0, 1] and all scores.

        Returns:
            `[agent, threshold]` variables: `share` is the fraction of runs above the threshold,
            and `low` and `high` bound its interval.

        Raises:
            ConfigError: If a run is unfinished.
        """
        scores = self.normalized_scores.values
        if thresholds is None:
            low, high = min(0, scores.min()), max(1, scores.max())
            threshold_array = np.linspace(low, high, _DEFAULT_THRESHOLD_COUNT)
        else:
            threshold_array = np.asarray(thresholds, float)
        fractions = statistics.compute_performance_profile(scores, threshold_array)
        estimate = statistics.compute_proportion_interval(fractions, scores[0].size)
        variables = {
            name: (("agent", "threshold"), values)
            for name, values in zip(("share", "low", "high"), estimate, strict=True)
        }
        return xr.Dataset(variables, {"agent": list(self.runs), "threshold": threshold_array})

    def plot(self) -> "Figure":
        """Plots the interquartile means and the performance profiles, with their intervals.

        Returns:
            A matplotlib figure with two panels.

        Raises:
            ConfigError: If a run is unfinished.
        """
        profiles = self.profiles()
        thresholds = profiles.threshold.values
        bands = {
            name: plots.Band(thresholds, *profiles.sel(agent=name).to_dataarray().values)
            for name in self.runs
        }
        return plots.plot_ablation(self._estimate_interquartile_means(), bands)

    def plot_curves(self, metric: str | None = None, *, smoothing: int = 1) -> "Figure":
        """Plots every agent's learning curve, with its interval.

        Args:
            metric: The metric to plot. The default is that of `Run.plot`.
            smoothing: The window of the moving average, in log points.

        Returns:
            A matplotlib figure with one panel for each environment.

        Raises:
            ConfigError: If a run has no metric named `metric`.
        """
        metric = metric or min(
            run.main_metric for runs_by_env in self.runs.values() for run in runs_by_env.values()
        )
        panels = {
            env_name: {
                f"{agent_name}{suffix}": band
                for agent_name, runs_by_env in self.runs.items()
                for suffix, band in runs_by_env[env_name].compute_curves(metric, smoothing).items()
            }
            for env_name in self.bounds
        }
        return plots.plot_curves(panels, metric)

    def _stack_attribute(self, name: str) -> xr.DataArray:
        """Returns the `[seed]` attribute `name` of every `Run`, as `[agent, env, seed]`."""
        arrays = [
            [getattr(runs_by_env[env_name], name) for env_name in self.bounds]
            for runs_by_env in self.runs.values()
        ]
        seeds = arrays[0][0].seed.values
        coords = {"agent": list(self.runs), "env": list(self.bounds), "seed": seeds}
        return xr.DataArray(np.array(arrays), coords, list(coords), name)

    def _get_scores_by_agent(self) -> dict[str, np.ndarray]:
        """Returns each agent's `[env, seed]` normalized scores."""
        return dict(zip(self.runs, self.normalized_scores.values, strict=True))

    def _estimate_interquartile_means(self) -> dict[str, statistics.Estimate]:
        statistic = statistics.compute_interquartile_mean
        return {
            agent_name: statistics.compute_bootstrap_interval(statistic, scores)
            for agent_name, scores in self._get_scores_by_agent().items()
        }
