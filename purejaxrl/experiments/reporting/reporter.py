"""Delivery of new metrics to the progress display, the loggers and the user's callback."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from purejaxrl.errors import ConfigError
from purejaxrl.experiments.reporting.loggers import SupportsLogging
from purejaxrl.experiments.reporting.progress import Progress
from purejaxrl.experiments.results import Run
from purejaxrl.lazy_imports import pd
from purejaxrl.type_aliases import Setting

type Callback = Callable[[pd.DataFrame], bool | None]


class Reporter:
    """Opens the loggers and the progress display of `run`. `exit_stack` closes them."""

    def __init__(
        self,
        run: Run,
        exit_stack: contextlib.ExitStack,
        show_progress: bool,
        loggers: Sequence[SupportsLogging],
        callback: Callback | None,
    ) -> None:
        self._run = run
        self._loggers = loggers
        self._callback = callback
        for logger in loggers:
            logger.open(run)
            exit_stack.callback(logger.close)
        self._progress = None
        if show_progress:
            self._progress = exit_stack.enter_context(contextlib.closing(Progress(run)))
        self._is_reported = run.metrics_table.is_complete  # bool [runs, log points]

    def report_new_rows(self) -> bool:
        """Reports the new log points, and returns whether the callback requests a pause."""
        if self._progress:
            self._progress.update()
        if not self._loggers and self._callback is None:
            return False
        is_new = self._run.metrics_table.is_complete & ~self._is_reported
        if not is_new.any():
            return False
        self._is_reported |= is_new
        rows = self._run.table(is_new)
        for logger in self._loggers:
            logger.write(rows)
        should_pause: Setting = None if self._callback is None else self._callback(rows)
        if np.ndim(should_pause):
            raise ConfigError(
                f"callback must return a bool or None, got shape {np.shape(should_pause)}; "
                "add .any() or .all()"
            )
        return bool(should_pause)


def validate_callback_and_loggers(callback: object, loggers: object) -> None:
    """Raises `ConfigError` unless `callback` is callable or None and `loggers` lists loggers."""
    if callback is not None and not callable(callback):
        raise ConfigError(f"callback must be a function, got {callback!r}")
    if not isinstance(loggers, Sequence) or not all(map(_is_logger, loggers)):
        raise ConfigError(f"loggers must be a list such as [prl.CSVLogger(path)], got {loggers!r}")


def _is_logger(value: object) -> bool:
    # A logger class has the same attributes as its instances.
    return isinstance(value, SupportsLogging) and not isinstance(value, type)
