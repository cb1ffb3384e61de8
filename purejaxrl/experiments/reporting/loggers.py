"""Loggers, which receive the metrics of an experiment while it trains."""

import csv
import io
import re
import time
import urllib.parse
import uuid
from collections.abc import Hashable
from pathlib import Path
from typing import Protocol, runtime_checkable

from purejaxrl.errors import ConfigError, import_extra
from purejaxrl.experiments.results import Run
from purejaxrl.lazy_imports import pd
from purejaxrl.paths import StrPath, to_local_path
from purejaxrl.type_aliases import Setting

_MAX_HEADER_LENGTH = 2**16


@runtime_checkable
class SupportsLogging(Protocol):
    """The interface of `Logger`. The live figures of `plots` implement it without subclassing."""

    def open(self, run: Run) -> None:
        """Is called before training."""

    def write(self, rows: pd.DataFrame) -> None:
        """Is called with the metrics of new log points."""

    def close(self) -> None:
        """Is called when the experiment ends."""


class Logger:
    """The base class of loggers. Every method does nothing by default."""

    def open(self, run: Run) -> None:
        """Is called once, before training.

        Args:
            run: The results, which are updated during training. After a resume they include the
                earlier results. Strings that this method adds to `run.logger_state` are saved.
        """

    def write(self, rows: pd.DataFrame) -> None:
        """Is called with the metrics of new log points.

        During the call, `run.policy()` and `run.state()` return the current values.

        Args:
            rows: The new rows of `run.table()`, indexed by the swept settings, `seed` and
                `env_steps`.
        """

    def close(self) -> None:
        """Is called when the experiment finishes, pauses or raises, if `open` has returned."""


class CSVLogger(Logger):
    """Writes all metrics to a CSV file, with the rows and columns of `Run.table`.

    Args:
        path: The file. It must be new or empty, or the log of the run that is being resumed.

    Raises:
        ConfigError: If `path` is not a local path.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = to_local_path("path", path)

    def open(self, run: Run) -> None:
        """Rewrites the file with the saved rows of `run`, so that a resume duplicates no row.

        Args:
            run: The results so far.

        Raises:
            ConfigError: If the file has contents that `run` did not write.
        """
        saved_csv, state_key = format_csv(run.table()), f"csv:{self.path.absolute()}"
        is_registered = state_key in run.logger_state
        if self.path.exists() and not _can_overwrite(self.path, saved_csv, is_registered):
            raise ConfigError(
                f"{self.path} exists and is not this run's log; delete it or choose another path"
            )
        run.logger_state[state_key] = "created"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(b"")
        self._file = self.path.open("ab")  # kept open, so that its directory can be renamed
        self._append_text(saved_csv)

    def write(self, rows: pd.DataFrame) -> None:
        """Appends `rows` to the file."""
        self._append_text(format_csv(rows, header=False))

    def close(self) -> None:
        """Closes the file."""
        self._file.close()

    def _append_text(self, text: str) -> None:
        self._file.write(text.encode())
        self._file.flush()


class TensorBoardLogger(Logger):
    """Writes TensorBoard event files, with one TensorBoard run for each sweep point and seed.

    Args:
        directory: The parent of the runs' event directories.

    Raises:
        ConfigError: If `directory` is not a local path, or tensorboard is not installed.
    """

    def __init__(self, directory: StrPath) -> None:
        self.directory = to_local_path("directory", directory)
        self._event_proto = import_extra("tensorboard.compat.proto.event_pb2")
        self._record_writer = import_extra("tensorboard.summary.writer.record_writer")

    def open(self, run: Run) -> None:
        """Chooses a new name for the event files."""
        self._file_name = f"events.out.tfevents.{time.time_ns()}.purejaxrl"

    def write(self, rows: pd.DataFrame) -> None:
        """Appends `rows`. The files are closed after each call, since there may be thousands."""
        for run_name, metrics_by_step in _group_by_run(rows).items():
            event_directory = self.directory / urllib.parse.quote(run_name, safe="=,() ")
            event_directory.mkdir(parents=True, exist_ok=True)
            with (event_directory / self._file_name).open("ab") as file:
                for step, metrics in metrics_by_step.items():
                    event = self._event_proto.Event(wall_time=time.time(), step=step)
                    for tag, value in metrics.items():
                        event.summary.value.add(tag=tag, simple_value=value)
                    self._record_writer.RecordWriter(file).write(event.SerializeToString())


class WandbLogger(Logger):
    """Logs to one Weights & Biases run, as `<metric>/<point and seed>` against `env_steps`.

    A resumed experiment continues its W&B run. A W&B run that the user has open is not affected.

    Args:
        **init_kwargs: The arguments of `wandb.init`. `config` defaults to `Run.settings`.

    Raises:
        ConfigError: If wandb is not installed.
    """

    def __init__(self, **init_kwargs: Setting) -> None:
        self._wandb = import_extra("wandb")
        self._init_kwargs = init_kwargs

    def open(self, run: Run) -> None:
        """Calls `wandb.init`, and stores the ID of the W&B run in `run.logger_state`."""
        defaults: dict[str, Setting] = {"config": run.settings, "reinit": "create_new"}
        if run_id := self._init_kwargs.get("id") or run.logger_state.get("wandb_id"):
            defaults |= {"id": run_id, "resume": "allow", "allow_val_change": True}
        elif self._wandb.run is not None:  # WANDB_RUN_ID may hold the ID of the user's run
            defaults["id"] = uuid.uuid4().hex[:12]
        self._wandb_run = self._wandb.init(**defaults | self._init_kwargs)
        run.logger_state["wandb_id"] = self._wandb_run.id
        self._wandb_run.define_metric("*", step_metric="env_steps")

    def write(self, rows: pd.DataFrame) -> None:
        """Logs one entry for each log point in `rows`."""
        entries: dict[int, dict[str, float]] = {}
        for run_name, metrics_by_step in _group_by_run(rows).items():
            for step, metrics in metrics_by_step.items():
                entry = entries.setdefault(step, {})
                entry |= {f"{name}/{run_name}": value for name, value in metrics.items()}
        for step, entry in sorted(entries.items()):
            self._wandb_run.log(entry | {"env_steps": step})

    def close(self) -> None:
        """Finishes the W&B run."""
        self._wandb_run.finish()


def format_csv(rows: pd.DataFrame, header: bool = True) -> str:
    """Returns a metrics table as CSV, escaping labels that a spreadsheet would read as formulas."""
    escaped = rows.rename(index=_escape_csv_formula, columns=_escape_csv_formula)
    return escaped.to_csv(header=header, lineterminator="\n")


def _can_overwrite(path: Path, saved_csv: str, is_registered: bool) -> bool:
    """Returns whether `path` is empty, or is the log of the run whose saved rows are `saved_csv`.

    If the file `is_registered` in the run's logger state, it may also have unsaved rows.
    """
    if not path.is_file():
        return not path.is_dir()  # a device or a pipe has no contents to lose
    saved_header, *saved_table = csv.reader(io.StringIO(saved_csv))
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader([file.readline(_MAX_HEADER_LENGTH)]), [])
        if not header or not set(header) <= set(saved_header):
            return not path.stat().st_size
        file_rows = {tuple(row) for row in csv.reader(file) if row}
    column_indices = [saved_header.index(name) for name in header]
    saved_rows = {tuple(row[index] for index in column_indices) for row in saved_table}
    return file_rows <= saved_rows or (is_registered and saved_rows <= file_rows)


def _escape_csv_formula(label: Hashable) -> Hashable:
    is_formula = isinstance(label, str) and re.match(r"[=+@\t\r]|-(?![\d.e-]+$)", label)
    return f"'{label}" if is_formula else label


def _group_by_run(rows: pd.DataFrame) -> dict[str, dict[int, dict[str, float]]]:
    """Returns the non-NaN values in `rows` by run name, then step count, then metric name."""
    level_names = list(rows.index.names[:-1])
    runs: dict[str, dict[int, dict[str, float]]] = {}
    for (*labels, step), row in zip(rows.index, rows.to_dict("records"), strict=True):
        levels = zip(level_names, labels, strict=True)
        run_name = ",".join(f"{name}={label}" for name, label in levels)
        metrics = {name: value for name, value in row.items() if pd.notna(value)}
        runs.setdefault(run_name, {})[int(step)] = metrics
    return runs
