"""Elo ratings and confidence intervals from a score, which is the fraction of the points won."""

import math

import numpy as np

# A score of 1 would give an infinite Elo difference. Clipping limits it to about 800.
MAX_SCORE = 0.99
_NORMAL_QUANTILE = 1.959964  # the 97.5th percentile of the standard normal distribution


def compute_elo(score: float | np.ndarray) -> np.ndarray:
    """Returns the Elo rating difference at which `score` is the expected score, elementwise."""
    clipped_score = np.clip(score, 1 - MAX_SCORE, MAX_SCORE)
    return 400 * np.log10(clipped_score / (1 - clipped_score))


def compute_score_interval(score: float, game_count: int) -> tuple[float, float]:
    """Returns the lower and upper bounds of the 95% Wilson interval of `score`.

    Draws have less variance than wins and losses, so with draws the interval is conservative.
    """
    weight = _NORMAL_QUANTILE**2 / game_count
    center = (score + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * score * (1 - score) + weight**2 / 4) / (1 + weight)
    return max(0.0, center - radius), min(1.0, center + radius)
