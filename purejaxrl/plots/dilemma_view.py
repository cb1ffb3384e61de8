"""A logger that plots a prisoner's dilemma agent during training."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from purejaxrl.agents import Agent
from purejaxrl.envs import Env
from purejaxrl.envs.tasks.opponents import get_unwrapped_game
from purejaxrl.errors import ConfigError
from purejaxrl.paths import StrPath
from purejaxrl.plots.formats import validate_figure_path
from purejaxrl.plots.notebook import NotebookOutput, is_in_notebook
from purejaxrl.type_aliases import Setting
from purejaxrl.validation import Bounds, validate_float

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure

# The interval between plots is at least this multiple of the time that a plot takes.
_MIN_INTERVAL_RATIO = 10


class _SweepAxes(Protocol):
    """The members of `SweepAxes` that the view uses."""

    def get_selector(self, point_index: int) -> Mapping[str, Setting]: ...

    def find_run(self, seed: int | None, point: Mapping[str, Setting]) -> int: ...


class _Run(Protocol):
    """The members of `prl.Run` that the view uses. That class is in a higher layer."""

    @property
    def axes(self) -> _SweepAxes: ...

    @property
    def env_steps(self) -> "xr.DataArray": ...

    def setup(self, **point: Setting) -> tuple[Agent, Env]: ...

    def plot_dilemma(self, seed: int | None = None, **point: Setting) -> "Figure": ...


class DilemmaView:
    """A logger that keeps `run.plot_dilemma()` up to date, in a notebook output or in a file.

    Args:
        seed: The seed to plot. The default is the first.
        path: A .png, .pdf or .svg file to write the figure to.
        seconds: The minimum time between plots. The interval grows if plotting would take more
            than a tenth of the training time.
        **point: The swept settings of the run to plot. The default is the first sweep point.

    Attributes:
        figure: The latest figure, or None before the first.

    Raises:
        ConfigError: If `path` has an unsupported extension, or `seconds` is negative.
    """

    def __init__(
        self,
        seed: int | None = None,
        *,
        path: StrPath | None = None,
        seconds: float = 3.0,
        **point: Setting,
    ) -> None:
        self.seed = seed
        self.point = point
        self.path = None if path is None else validate_figure_path(path)
        self.seconds = validate_float("seconds", seconds, Bounds(minimum=0, allow_infinite=True))
        self.figure: Figure | None = None

    def open(self, run: _Run) -> None:
        """Validates the environment and the selected run, before anything is compiled.

        Args:
            run: The live `prl.Run`.

        Raises:
            ConfigError: If `seed` and `point` do not select a prisoner's dilemma run.
        """
        # Deferred, because this module imports gymnax.
        from purejaxrl.envs.tasks.prisoners_dilemma import PrisonersDilemma

        self._run = run
        self._selector = self.point or run.axes.get_selector(0)
        self._run_index = run.axes.find_run(self.seed, self._selector)
        _, env = run.setup(**self._selector)
        get_unwrapped_game(env, PrisonersDilemma)  # raises for any other environment
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        self._output = NotebookOutput() if is_in_notebook() else None
        self._next_plot_time = 0.0 if self._output or self.path else math.inf
        self._plotted_env_steps = 0
        self.figure = None

    def write(self, rows: "pd.DataFrame") -> None:
        """Updates the figure if the minimum interval has passed.

        Args:
            rows: The new metrics, which are unused because the figure shows the full history.
        """
        start_time = time.monotonic()
        if start_time < self._next_plot_time:
            return
        includes_compilation = self.figure is None
        self._update_figure()
        now = time.monotonic()
        plot_seconds = 0 if includes_compilation else now - start_time
        self._next_plot_time = now + max(self.seconds, _MIN_INTERVAL_RATIO * plot_seconds)

    def close(self) -> None:
        """Plots the final policy."""
        with contextlib.suppress(ConfigError):  # an interrupted run may have no policy
            self._update_figure()

    def _update_figure(self) -> None:
        env_steps = self._run.env_steps.values.flat[self._run_index]
        if env_steps == self._plotted_env_steps:  # its execution stage is not the current one
            return
        self.figure = self._run.plot_dilemma(self.seed, **self._selector)
        self._plotted_env_steps = env_steps
        if self._output:
            self._output.show_figure(self.figure)
        if self.path:
            self.figure.savefig(self.path)
