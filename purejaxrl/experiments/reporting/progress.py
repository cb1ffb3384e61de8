"""Progress display: a bar on a terminal, lines in a log file, or a bar and a plot in a notebook."""

import math
import sys
import time

import numpy as np
from tqdm import tqdm

from purejaxrl.experiments.results import Run
from purejaxrl.experiments.storage.metrics_table import UNFINISHED
from purejaxrl.matches.rating_metrics import select_progress_metric
from purejaxrl.plots.notebook import NotebookOutput, is_in_notebook

LINE_INTERVAL_SECONDS = 10.0
PLOT_INTERVAL_SECONDS = 3.0
_STATISTICS_FORMAT = "{rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    """Displays the total environment steps of all runs on standard error."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_in_notebook = is_in_notebook()
        self._has_bar = self._is_in_notebook or sys.stderr.isatty()
        self._plot_output = NotebookOutput()
        self._last_display_time = time.monotonic()
        self._printed_steps: float | None = None
        self._is_compiling = True
        self._bar = self._open_bar("compiling", leave=False)

    def update(self) -> None:
        """Updates the display from the current results."""
        postfix = self._format_latest_performance()
        if self._is_compiling:  # a new bar, so that its rate excludes the compilation time
            self._bar.close()
            self._bar, self._is_compiling = self._open_bar(postfix, leave=True), False
        completed_steps, self._bar.total = self._count_steps()
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(completed_steps - self._bar.n)
        interval = PLOT_INTERVAL_SECONDS if self._has_bar else LINE_INTERVAL_SECONDS
        if time.monotonic() - self._last_display_time > interval:
            self._display_line_or_plot()

    def close(self) -> None:
        """Displays the final progress and closes the bar."""
        if not self._is_compiling:
            self._display_line_or_plot()
        self._bar.close()

    def _open_bar(self, postfix: str, leave: bool) -> tqdm:
        completed_steps, total_steps = self._count_steps()
        # The bar replaces the step counts, so that the line fits in 80 columns.
        steps_format = "|{bar}| " if self._has_bar else ", {n_fmt}/{total_fmt} steps, "
        return tqdm(
            desc=self._run.title,
            initial=completed_steps,
            total=total_steps,
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=self._has_bar,
            postfix=postfix,
            leave=leave,
            bar_format="{desc}: {percentage:3.0f}%" + steps_format + _STATISTICS_FORMAT,
            delay=0 if self._has_bar else math.inf,  # without a bar, tqdm only formats the line
        )

    def _display_line_or_plot(self) -> None:
        if not self._has_bar:
            if self._bar.n != self._printed_steps:
                print(self._bar, file=sys.stderr, flush=True)
            self._printed_steps = self._bar.n
        elif self._is_in_notebook:
            self._plot_output.show_figure(self._run.plot(self._select_plot_metric()))
        self._last_display_time = time.monotonic()

    def _select_plot_metric(self) -> str:
        names = self._run.metric_names
        if "episode_return" in names:
            return self._run.main_metric
        return names[0] if names else "true_env_steps"

    def _count_steps(self) -> tuple[int, int]:
        """Returns the completed and the planned environment steps, summed over the runs."""
        metrics_table = self._run.metrics_table
        iterations, steps_per_iteration = (
            metrics_table.iterations,
            metrics_table.steps_per_iteration,
        )
        is_unfinished = metrics_table.status == UNFINISHED
        planned_iterations = np.where(
            is_unfinished, metrics_table.log_iterations[:, -1], iterations
        )
        return int(iterations @ steps_per_iteration), int(planned_iterations @ steps_per_iteration)

    def _format_latest_performance(self) -> str:
        """Returns the mean over runs of each run's latest value of the progress metric, as text."""
        metrics_table, names = self._run.metrics_table, self._run.metric_names
        metric = select_progress_metric(names)
        if metric not in names:
            return ""
        totals, counts = np.moveaxis(
            metrics_table.metric_accumulators[:, :, names.index(metric)], -1, 0
        )
        has_value = (counts > 0) & np.isfinite(totals)  # [runs, log points]
        runs = np.flatnonzero(has_value.any(axis=1))
        if not len(runs):
            return ""
        latest = runs, -1 - has_value[runs, ::-1].argmax(axis=1)
        return f"{metric.removeprefix('episode_')} {np.mean(totals[latest] / counts[latest]):.4g}"
