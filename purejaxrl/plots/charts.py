"""Learning curves, interval plots and heat maps, and the style that all figures use."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from matplotlib.typing import ColorType

MAX_INSET_LEGEND_ENTRIES = 5
MAX_LEGEND_ROWS = 16
MAX_LEGEND_ENTRIES = 2 * MAX_LEGEND_ROWS
MAX_ANNOTATED_CELLS = 100
MAX_PANEL_COLUMNS = 3

type _Estimates = Mapping[str, Iterable[float | np.ndarray]]  # `(value, low, high)` by label


class Band(NamedTuple):
    """A curve of `N` points with a confidence band.

    Attributes:
        x: `[N]` horizontal coordinates, such as environment steps.
        value: `[N]` estimates. A point whose estimate is NaN is not plotted.
        low: `[N]` lower bounds of the confidence interval.
        high: `[N]` upper bounds of the confidence interval.
    """

    x: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not been initialized."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot_curves(panels: Mapping[str, Mapping[str, Band]], metric: str) -> Figure:
    """Plots `metric` against environment steps. `panels` maps each title to curves by label."""
    figure, all_axes = make_panels(len(panels), 6.0, 3.8)
    y_label = "Elo above the opponent" if metric == "elo" else metric.replace("_", " ")
    for axes, (title, bands) in zip(all_axes, panels.items(), strict=True):
        _draw_bands(axes, bands)
        axes.set(
            title=escape_math_text(title),
            xlabel="environment steps",
            ylabel=escape_math_text(y_label),
        )
        _limit_y_range(axes, np.concatenate([band.value for band in bands.values()]))
        axes.set_xlim(0, max(band.x[-1] for band in bands.values()))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def plot_intervals(estimates: _Estimates, x_label: str, title: str) -> Figure:
    """Plots each `(value, low, high)` of `estimates` as a horizontal interval, top to bottom."""
    figure, (axes,) = make_panels(1, 7.0, min(1.6 + 0.3 * len(estimates), 60))
    _draw_intervals(axes, estimates)
    axes.set(xlabel=x_label, title=escape_math_text(title))
    return figure


def plot_ablation(means: _Estimates, profiles: Mapping[str, Band]) -> Figure:
    """Plots the interquartile means of agents beside their performance profiles."""
    figure, (mean_axes, profile_axes) = make_panels(2, 5.0, max(3.6, 1.6 + 0.3 * len(means)))
    _draw_intervals(mean_axes, means)
    mean_axes.set(title="Interquartile mean", xlabel="normalised score")
    _draw_bands(profile_axes, profiles)
    profile_axes.set(
        title="Performance profile", xlabel="normalised score", ylabel="fraction of runs above"
    )
    return figure


def plot_heat_map(
    scores: np.ndarray,
    diverged_counts: np.ndarray,
    labels: Mapping[str, Sequence[object]],
    title: str,
) -> Figure:
    """Plots `scores` over its first two axes, with one panel per combination of the other axes.

    `labels` maps the name of each axis of `scores` to its tick labels. `diverged_counts` has the
    shape of `scores`.
    """
    (y_name, y_labels), (x_name, x_labels), *panel_labels = labels.items()
    combinations = list(itertools.product(*(range(len(values)) for _, values in panel_labels)))
    figure, all_axes = make_panels(
        len(combinations), 2.6 + 0.7 * min(len(x_labels), 12), 1.8 + 0.45 * min(len(y_labels), 12)
    )
    norm = matplotlib.colors.Normalize(np.fmin.reduce(scores, None), np.fmax.reduce(scores, None))
    for axes, indices in zip(all_axes, combinations, strict=True):
        panel_index: tuple[slice | int, ...] = (slice(None), slice(None), *indices)
        panel_scores = scores[panel_index]
        image = axes.imshow(panel_scores, aspect="auto", origin="lower", norm=norm)
        axes.set_xticks(
            range(len(x_labels)), map(escape_math_text, x_labels), rotation=20, ha="right"
        )
        axes.set_yticks(range(len(y_labels)), map(escape_math_text, y_labels))
        panel_title = ", ".join(
            f"{name}={values[index]}"
            for (name, values), index in zip(panel_labels, indices, strict=True)
        )
        axes.set(
            xlabel=escape_math_text(x_name),
            ylabel=escape_math_text(y_name),
            title=escape_math_text(panel_title or title),
        )
        axes.grid(False)
        if panel_scores.size <= MAX_ANNOTATED_CELLS:
            _annotate_cells(axes, panel_scores, diverged_counts[panel_index], norm)
    figure.colorbar(image, ax=all_axes, label="mean score")
    return figure


def make_panels(panel_count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """Returns a figure and its axes, each `width` by `height` inches, in rows of up to three."""
    column_count = min(panel_count, MAX_PANEL_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    figure = make_figure(width * column_count, height * row_count)
    return figure, [
        style_axes(figure.add_subplot(row_count, column_count, index + 1))
        for index in range(panel_count)
    ]


def make_figure(width: float, height: float) -> Figure:
    """Returns an empty figure of `width` by `height` inches."""
    return _NotebookFigure((width, height), dpi=120, layout="constrained")


def style_axes(axes: Axes) -> Axes:
    """Hides the top and right spines of `axes`, adds a light grid, and returns `axes`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def escape_math_text(label: object) -> str:
    """Returns `label` as a string that matplotlib does not parse as mathtext."""
    return str(label).replace("$", r"\$")


def _annotate_cells(
    axes: Axes, scores: np.ndarray, diverged_counts: np.ndarray, norm: matplotlib.colors.Normalize
) -> None:
    for (row, column), score in np.ndenumerate(scores):
        diverged_count = diverged_counts[row, column]
        text = f"{score:.4g}" + (f"\n{diverged_count} diverged" if diverged_count else "")
        color = "white" if norm(score) < 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize="small")


def _draw_bands(axes: Axes, bands: Mapping[str, Band]) -> None:
    lines = []
    for band, color in zip(bands.values(), _select_colors(len(bands)), strict=True):
        x, value, low, high = (np.asarray(array)[~np.isnan(band.value)] for array in band)
        lines += axes.plot(x, value, color=color, marker="o" if len(x) == 1 else None)
        axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
    labels = [escape_math_text(label.strip()) for label in bands]
    if not any(labels) or len(labels) > MAX_LEGEND_ENTRIES:
        return
    if len(labels) <= MAX_INSET_LEGEND_ENTRIES:
        axes.legend(lines, labels, fontsize="small", frameon=False)
        return
    # A longer legend is placed beside the axes, and the figure is widened by its width.
    legend = axes.legend(
        lines,
        labels,
        fontsize="x-small",
        ncols=math.ceil(len(labels) / MAX_LEGEND_ROWS),
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    figure = axes.get_figure(root=True)
    if figure is not None:
        figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def _limit_y_range(axes: Axes, values: np.ndarray) -> None:
    """Limits the y axis to twice the range of `values`.

    With few seeds the confidence bands are so wide that the curves would appear flat.
    """
    values = values[np.isfinite(values)]
    if values.size and (margin := np.ptp(values) / 2):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))


def _draw_intervals(axes: Axes, estimates: _Estimates) -> None:
    value, low, high = np.array(list(estimates.values()), float).T
    rows, colors = np.arange(len(estimates)), _select_colors(len(estimates))
    axes.hlines(rows, low, high, colors=colors, linewidth=8, alpha=0.4)
    axes.scatter(value, rows, color=colors, zorder=3)
    axes.set_yticks(rows, map(escape_math_text, estimates))
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def _select_colors(color_count: int) -> list[ColorType]:
    if color_count <= 10:  # the length of matplotlib's default colour cycle
        return [f"C{index}" for index in range(color_count)]
    return list(matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, color_count)))
