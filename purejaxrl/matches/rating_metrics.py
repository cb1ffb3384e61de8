"""Interpretation of the `points/<opponent>` metrics, which rate an agent against fixed players.

An agent without these metrics is measured by its episode return.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from purejaxrl.matches.ratings import compute_elo

_POINTS_PREFIX = "points/"
_ELO_METRIC = "elo"
_RETURN_METRIC = "episode_return"


class CurveSource(NamedTuple):
    """How to compute one learning curve from a logged metric."""

    metric: str
    label_suffix: str = ""
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray  # monotonically increasing


def list_opponents(logged_metrics: Iterable[str]) -> list[str]:
    """Returns the names of the opponents that `logged_metrics` rate an agent against."""
    return [
        name.removeprefix(_POINTS_PREFIX)
        for name in logged_metrics
        if name.startswith(_POINTS_PREFIX)
    ]


def select_plot_metric(logged_metrics: Iterable[str]) -> str:
    """Returns the metric that a learning curve shows by default."""
    return _ELO_METRIC if list_opponents(logged_metrics) else _RETURN_METRIC


def select_progress_metric(logged_metrics: Iterable[str]) -> str:
    """Returns the logged metric that measures progress. Self-play returns would not."""
    opponents = list_opponents(logged_metrics)
    return _POINTS_PREFIX + opponents[-1] if opponents else _RETURN_METRIC


def list_curve_sources(metric: str, logged_metrics: Iterable[str]) -> list[CurveSource]:
    """Returns the curves of `metric`: one for each opponent if it is "elo", and otherwise one."""
    opponents = list_opponents(logged_metrics)
    if not opponents or str(metric).casefold() != _ELO_METRIC:
        return [CurveSource(metric)]
    return [
        CurveSource(_POINTS_PREFIX + opponent, f" against {opponent}", compute_elo)
        for opponent in opponents
    ]
