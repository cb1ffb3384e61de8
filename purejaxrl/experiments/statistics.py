"""Estimates and confidence intervals over seeds.

The statistics of `[environments, seeds]` scores follow Agarwal et al. (2021),
https://arxiv.org/abs/2108.13264.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from purejaxrl.lazy_imports import pd

CONFIDENCE_LEVEL = 0.95
BOOTSTRAP_SAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def compute_mean_interval(samples: np.ndarray, axis: int = -1) -> Estimate:
    """Returns the mean of the non-NaN samples, with Student's t interval (NaN for one sample)."""
    samples = np.asarray(samples, np.float64)
    sample_count = np.isfinite(samples).sum(axis)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN is intended
        mean = np.nanmean(samples, axis)
        standard_error = np.nanstd(samples, axis, ddof=1) / np.sqrt(sample_count)
    radius = scipy.special.stdtrit(sample_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error
    return Estimate(mean, mean - radius, mean + radius)


def compute_mean_curve(values: np.ndarray, is_pending: np.ndarray, window_size: int) -> Estimate:
    """Returns the moving average over log points of `[seeds, points]` values, averaged over seeds.

    Entries that are `is_pending`, because the run has not reached them, are excluded. Other NaN
    entries are forward-filled. Otherwise the mean would be biased toward the seeds that have short
    episodes and those that have not stopped early.
    """
    has_any_value = ~np.isnan(values).all(axis=0)
    filled = pd.DataFrame(values.T).ffill().mask(is_pending.T)[has_any_value]
    smoothed = filled.rolling(window_size, min_periods=1, center=True).mean().where(filled.notna())
    return compute_mean_interval(smoothed.reindex(range(values.shape[1])).to_numpy())


def compute_interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Returns the 25% trimmed mean of `[..., environments, seeds]` scores, pooling both axes."""
    return scipy.stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def compute_improvement_probability(scores: np.ndarray, baseline_scores: np.ndarray) -> np.ndarray:
    """Returns the probability that a run scores above a baseline run on a random environment.

    Both arguments are `[..., environments, seeds]`. A tie counts as half a win.
    """
    seed_count, baseline_seed_count = scores.shape[-1], baseline_scores.shape[-1]
    ranks = scipy.stats.rankdata(np.concatenate([scores, baseline_scores], axis=-1), axis=-1)
    # The Mann-Whitney U statistic.
    win_counts = ranks[..., :seed_count].sum(axis=-1) - seed_count * (seed_count + 1) / 2
    return win_counts.mean(axis=-1) / (seed_count * baseline_seed_count)


def compute_performance_profile(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Returns the fraction of `[..., environments, seeds]` scores above each of `thresholds`."""
    fractions = [(scores > threshold).mean(axis=(-2, -1)) for threshold in thresholds]
    return np.stack(fractions, axis=-1)


def compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], np.ndarray], scores: np.ndarray
) -> Estimate:
    """Returns `statistic(scores)` with a bootstrap interval that is stratified by environment.

    With few seeds, the plain percentile interval is too narrow, by the ratio between Student's t
    interval and a normal interval with the biased variance. The expanded percentile interval of
    Hesterberg (2015) widens the percentiles by that ratio.
    """
    seed_count = scores.shape[-1]
    if seed_count < 2:  # the variance is undefined
        return Estimate(statistic(scores), np.array(np.nan), np.array(np.nan))
    rng = np.random.default_rng(0)  # fixed, so that a study's intervals are reproducible
    indices = rng.integers(seed_count, size=(BOOTSTRAP_SAMPLE_COUNT, *scores.shape))
    replicates = statistic(np.take_along_axis(scores[None], indices, -1))
    t_quantile = scipy.special.stdtrit(seed_count - 1, (1 - CONFIDENCE_LEVEL) / 2)
    tail = scipy.special.ndtr(t_quantile * np.sqrt(seed_count / (seed_count - 1)))
    return Estimate(statistic(scores), *np.quantile(replicates, [tail, 1 - tail], axis=0))


def compute_proportion_interval(proportion: np.ndarray, sample_count: int) -> Estimate:
    """Returns the Clopper-Pearson interval, which keeps its coverage near 0 and 1.

    It is conservative for any mean of `sample_count` independent values between 0 and 1, and for
    an average of such means, such as the fraction of pairs of runs that an agent wins.
    """
    tail, successes = (1 - CONFIDENCE_LEVEL) / 2, proportion * sample_count
    low = scipy.special.betaincinv(successes, sample_count - successes + 1, tail)
    high = scipy.special.betaincinv(successes + 1, sample_count - successes, 1 - tail)
    return Estimate(proportion, np.where(proportion > 0, low, 0), np.where(proportion < 1, high, 1))


def compute_improvement_interval(scores: np.ndarray, baseline_scores: np.ndarray) -> Estimate:
    """Returns the probability of improvement, `(1 + wins - losses) / 2`, with its interval.

    Newcombe's method combines the intervals of the win and loss fractions, so that ties, which
    have no variance, narrow the result. Without ties it equals `compute_proportion_interval`.
    """
    probability = compute_improvement_probability(scores, baseline_scores)
    ties = (scores[..., :, None] == baseline_scores[..., None, :]).mean(axis=(-3, -2, -1))
    sample_count = scores.shape[-2] * min(scores.shape[-1], baseline_scores.shape[-1])
    wins = compute_proportion_interval(np.clip(probability - ties / 2, 0, 1), sample_count)
    losses = compute_proportion_interval(np.clip(1 - probability - ties / 2, 0, 1), sample_count)
    product = wins.value * losses.value
    correlation = -np.sqrt(np.where(ties > 0, product / (product + ties + 1e-300), 1))

    def combine_margins(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.sqrt(left**2 + right**2 - 2 * correlation * left * right) / 2

    low = probability - combine_margins(wins.value - wins.low, losses.high - losses.value)
    high = probability + combine_margins(wins.high - wins.value, losses.value - losses.low)
    return Estimate(probability, np.maximum(low, 0), np.minimum(high, 1))
