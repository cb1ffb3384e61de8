"""The host loop of an experiment.

It proceeds in rounds. A round advances every batch of the current execution stage for a short
time, then reports metrics, checks for signals and deadlines, and saves if it is time to.
"""

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from purejaxrl._jax.compilation import MAX_PROGRAMS, evict_compilation_cache
from purejaxrl.experiments.execution import checkpoint_kinds
from purejaxrl.experiments.execution.distributed import ProcessGroup
from purejaxrl.experiments.execution.plan import ExperimentPlan
from purejaxrl.experiments.execution.resource_limits import get_core_count
from purejaxrl.experiments.execution.run_batch import RunBatch, StateLoader, open_run_batches
from purejaxrl.experiments.execution.scheduler import ExecutionStage
from purejaxrl.experiments.execution.signals import defer_signals
from purejaxrl.experiments.storage.checkpoint_cache import CheckpointCache
from purejaxrl.experiments.storage.metrics_table import MetricsTable

# Long enough that threads seldom wait for each other, and short enough for a responsive display.
ROUND_SECONDS = 0.5
MAX_ROUND_GROWTH = 4.0
# An evaluation that takes longer continues in the next round.
EVALUATION_ROUND_SECONDS = 2.0
# The save before scoring is skipped if saving would exceed this fraction of the elapsed time.
MAX_SAVE_TIME_FRACTION = 0.05
# The most time slices in a round, since each compiled call has an overhead.
MAX_SLICE_COUNT = 4
# The checkpoints of finished stages stay in memory until the next save, up to this size.
MAX_UNSAVED_BYTES = 2**28
# XLA uses several threads for each compilation, and each takes some 100 MB.
MAX_CONCURRENT_COMPILATIONS = 4


@dataclasses.dataclass
class TrainingLoop:
    """Trains and scores the execution stages of an experiment in order.

    Attributes:
        plan: The experiment.
        metrics_table: Receives the metrics, scores and statuses.
        checkpoint_cache: Receives the states and policies.
        processes: The processes that share the experiment.
        thread_count: How many batches run concurrently.
        load_source_state: Returns a run's initial state, or is None to initialize from the seed.
        report: Called after each round. It returns true to pause the experiment.
        report_every_log_point: Whether a round ends at each log point, so `report` can pause there.
        expose_live_checkpoints: Whether `report` can read the states and policies in training.
        save: Writes the run directory, or is None if there is none.
        checkpoint_seconds: The time between saves.
        deadline: The `time.monotonic` value at which training pauses.
        scoring_timeout: How many seconds scoring may continue past `deadline`.
    """

    plan: ExperimentPlan
    metrics_table: MetricsTable
    checkpoint_cache: CheckpointCache
    processes: ProcessGroup
    thread_count: int
    load_source_state: StateLoader | None
    report: Callable[[], bool]
    report_every_log_point: bool
    expose_live_checkpoints: bool
    save: Callable[[], None] | None
    checkpoint_seconds: float
    deadline: float
    scoring_timeout: float

    def run_stages(self, stages: list[ExecutionStage]) -> None:
        """Returns when all runs have ended or the experiment has paused."""
        self._last_save_time = time.monotonic()
        self._last_save_duration = 0.0
        self._has_unsaved_changes = False
        # Without a directory to save to or a process to notify, a signal need not be deferred.
        should_defer = self.save is not None or self.processes.is_distributed
        with (
            defer_signals((signal.SIGINT, signal.SIGTERM) if should_defer else ()) as self._signals,
            ThreadPoolExecutor(self.thread_count) as self._thread_pool,
            _open_compilation_pool() as self._compilation_pool,
        ):
            for stage in _limit_programs_per_stage(stages):
                batches: list[RunBatch] = []  # releases the previous stage's compiled programs
                evict_compilation_cache()  # a process crashes if it runs out of memory maps
                batches = open_run_batches(
                    self.plan, stage, self.metrics_table, self.checkpoint_cache
                )
                is_paused = self._train_batches(_filter_training(batches))
                has_signal, *_ = self._synchronize()
                if has_signal or not self._score_batches(batches) or is_paused:
                    break
                if len(stages) > 1:
                    self._free_finished_states()
            self._save_checkpoints(batches)

    def _train_batches(self, batches: list[RunBatch]) -> bool:
        """Trains until all runs in `batches` have ended, and returns whether it paused before."""
        if not batches:
            return False
        for batch in batches:
            batch.precompile(self._compilation_pool, self.load_source_state is not None)
        for batch in batches:  # in the calling thread, since no other may read the run directory
            batch.init_state(self.load_source_state)
        # Positions and the round length are measured in log points.
        start = end = min(batch.position for batch in batches)
        round_length = max(batch.iteration_length for batch in batches)
        while active_batches := _filter_training(batches):
            # After an unfinished evaluation, the round repeats with the same end position.
            is_repeat = any(batch.is_evaluating for batch in active_batches)
            if not is_repeat:
                max_end = math.floor(end) + 1 if self.report_every_log_point else math.inf
                start, end = end, min(end + round_length, max_end)
            start_time, self._has_unsaved_changes = time.monotonic(), True
            self._run_training_round(active_batches, start, end)

            now = time.monotonic()
            is_evaluating = any(batch.is_evaluating for batch in active_batches)
            is_pause_requested = not is_evaluating and self._report_metrics(active_batches)
            has_signal, round_seconds, should_pause, should_save = self._synchronize(
                now - start_time,
                is_pause_requested or now >= self.deadline,
                now - self._last_save_time >= self.checkpoint_seconds,
            )
            if is_evaluating and (has_signal or should_pause or should_save):
                # A resumed experiment does not report saved rows, so they are reported first.
                is_pause_requested = self._report_metrics(active_batches)
                should_pause = self.processes.all_reduce_any(is_pause_requested) or should_pause
            if has_signal or should_pause:
                for batch in active_batches:
                    batch.pause_training()
                return True
            if not is_repeat:
                growth = min(MAX_ROUND_GROWTH, ROUND_SECONDS / (round_seconds + 1e-9))
                round_length = min(round_length * growth, len(self.metrics_table.log_env_steps))
            if self.save and should_save:
                self._save_checkpoints(active_batches)
        return False

    def _run_training_round(self, batches: list[RunBatch], start: float, end: float) -> None:
        """Advances `batches` from position `start` to position `end`."""
        slice_count = 1
        if len(batches) > self.thread_count:
            # Time slices make the task count a multiple of `thread_count`, so no thread is idle.
            slice_count = self.thread_count // math.gcd(len(batches), self.thread_count)
        positions = np.linspace(start, end, min(slice_count, MAX_SLICE_COUNT) + 1)[1:]
        locks = {batch: threading.Lock() for batch in batches}
        evaluation_deadline = time.monotonic() + EVALUATION_ROUND_SECONDS

        def train_slice(task: tuple[float, RunBatch]) -> None:
            position, batch = task
            with locks[batch]:
                batch.train_until(position, evaluation_deadline)

        self._run_tasks(train_slice, list(itertools.product(positions, batches)))

    def _report_metrics(self, batches: list[RunBatch]) -> bool:
        """Calls `report`, and returns whether it requests a pause."""
        readers = [batch.get_live_reader() for batch in batches if self.expose_live_checkpoints]
        try:
            with self.processes.propagate_errors(), self.checkpoint_cache.use_live_readers(readers):
                return self.report()
        except Exception:  # an error in the user's callback or logger must not lose any training
            self._save_checkpoints(batches)
            raise

    def _score_batches(self, batches: list[RunBatch]) -> bool:
        """Saves, scores the runs that have ended or paused, and returns whether all were scored."""
        if not _filter_unscored(batches):
            return True
        for batch in batches:  # scoring may read a paused run's policy from the cache
            batch.cache_live_checkpoints()
        max_save_duration = MAX_SAVE_TIME_FRACTION * (time.monotonic() - self._last_save_time)
        if self.processes.all_reduce_any(self._last_save_duration <= max_save_duration):
            self._save_checkpoints(batches)
        deadline, self._has_unsaved_changes = None, True
        while unscored_batches := _filter_unscored(batches):
            try:
                self._run_scoring_round(unscored_batches)
            except Exception:
                self._save_checkpoints(batches)
                raise
            # The timeout starts after the first round, so that it excludes compilation.
            deadline = deadline or max(self.deadline, time.monotonic()) + self.scoring_timeout
            has_signal, has_timed_out = self._synchronize(time.monotonic() >= deadline)
            if has_signal or has_timed_out:
                return False
            unsaved_seconds = time.monotonic() - self._last_save_time
            if self.processes.all_reduce_any(unsaved_seconds >= self.checkpoint_seconds):
                self._save_checkpoints(batches)
                self._has_unsaved_changes = True
        return True

    def _run_scoring_round(self, batches: list[RunBatch]) -> None:
        deadline = time.monotonic() + EVALUATION_ROUND_SECONDS

        def score_batch(batch: RunBatch) -> None:
            is_first = batch is batches[0]  # always runs, so that every round makes progress
            if is_first or not self.processes.all_reduce_any(time.monotonic() >= deadline):
                batch.score_runs(deadline)

        self._run_tasks(score_batch, batches)

    def _synchronize(self, *values: float) -> list[float]:
        """Returns any process's pending signal number, or 0, then the maximum of each value."""
        local_signal = max(self._signals, default=0)
        signal_number, *maxima = self.processes.all_reduce_max(local_signal, *values)
        if signal_number:
            self._signals.append(int(signal_number))  # so that every process raises it
        return [signal_number, *maxima]

    def _run_tasks[Task](self, function: Callable[[Task], None], tasks: Sequence[Task]) -> None:
        if len(tasks) > 1 and self.thread_count > 1:
            list(self._thread_pool.map(function, tasks))
        else:  # in the calling thread, where JAX's context managers and a debugger apply
            for task in tasks:
                function(task)

    def _free_finished_states(self) -> None:
        """Limits the memory of finished stages, by saving their states or by discarding them."""
        if not self.save:
            self.checkpoint_cache.evict_entries(checkpoint_kinds.STATE)
        elif self.processes.all_reduce_any(
            self.checkpoint_cache.count_unsaved_bytes() > MAX_UNSAVED_BYTES
        ):
            self._save_checkpoints([])

    def _save_checkpoints(self, batches: list[RunBatch]) -> None:
        """Copies the active runs of `batches` to the cache, and saves any unsaved changes."""
        start_time = time.monotonic()
        for batch in batches:
            batch.cache_live_checkpoints()
        if self.save and self._has_unsaved_changes:
            self.save()
            self._last_save_duration = time.monotonic() - start_time
            self._has_unsaved_changes = False
        self._last_save_time = time.monotonic()


@contextlib.contextmanager
def _open_compilation_pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(min(get_core_count(), MAX_CONCURRENT_COMPILATIONS))
    try:
        yield pool
    finally:  # after an error or a pause, programs that have not started are not needed
        pool.shutdown(cancel_futures=True)


def _filter_training(batches: list[RunBatch]) -> list[RunBatch]:
    return [batch for batch in batches if batch.is_active.any()]


def _filter_unscored(batches: list[RunBatch]) -> list[RunBatch]:
    return [batch for batch in batches if batch.is_unscored.any()]


def _limit_programs_per_stage(stages: list[ExecutionStage]) -> Iterator[ExecutionStage]:
    """Yields `stages`, split so that none has more than `MAX_PROGRAMS` compilation groups."""
    for stage in stages:
        by_group = itertools.groupby(stage, lambda assignment: id(assignment.group))
        groups = [list(assignments) for _, assignments in by_group]
        for stage_groups in itertools.batched(groups, MAX_PROGRAMS):
            yield list(itertools.chain.from_iterable(stage_groups))
