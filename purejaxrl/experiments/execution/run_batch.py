"""A batch of runs that train together in one compiled program."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor

import jax
import numpy as np

from purejaxrl.agents import AgentState
from purejaxrl.errors import ConfigError
from purejaxrl.experiments.execution import run_functions
from purejaxrl.experiments.execution.batch_programs import BatchPrograms
from purejaxrl.experiments.execution.checkpoint_kinds import (
    BEST,
    MILESTONE,
    POLICY,
    SNAPSHOT,
    STATE,
    format_kind,
)
from purejaxrl.experiments.execution.chunked_evaluation import ChunkedEvaluation
from purejaxrl.experiments.execution.distributed import ProcessGroup, gather_array, get_local_rows
from purejaxrl.experiments.execution.episode_log import find_episode_log, get_latest_episodes
from purejaxrl.experiments.execution.plan import ExperimentPlan
from purejaxrl.experiments.execution.scheduler import (
    BatchAssignment,
    ExecutionStage,
    has_spare_memory,
)
from purejaxrl.experiments.storage.checkpoint_cache import (
    Arrays,
    CheckpointArrays,
    CheckpointCache,
    CheckpointKey,
    copy_batch_rows,
    restore_pytree,
    view_batch_rows,
)
from purejaxrl.experiments.storage.metrics_table import DIVERGED, FINISHED, UNFINISHED, MetricsTable
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import PyTree

type StateLoader = Callable[[int], Arrays]  # maps a run index to the arrays of a training state

_FINAL_EVALUATION_INDEX = 0


class RunBatch:
    """Runs that are either all unfinished at the same iteration, or all waiting for a score.

    When a run finishes, its state and policy are copied to `checkpoint_cache`. The vmapped batch
    has a fixed size, so that row is still computed and its results are discarded. The same holds
    for padding rows, which repeat the first runs. Every mask in this class is a `bool[rows]` array.

    Attributes:
        is_active: The mask of the rows that are training.
        state: The `[rows]` stacked training states, or None before `init_state`.
    """

    def __init__(
        self,
        plan: ExperimentPlan,
        assignment: BatchAssignment,
        programs: BatchPrograms,
        metrics_table: MetricsTable,
        checkpoint_cache: CheckpointCache,
    ) -> None:
        self._plan = plan
        self._programs = programs
        self._options = plan.options
        self._metrics_table = metrics_table
        self._checkpoint_cache = checkpoint_cache
        self._group = assignment.group
        self._sharding = sharding = assignment.sharding
        self._processes = ProcessGroup.from_devices(sharding.devices)
        self._local_rows = sharding.local_rows

        self._runs = np.resize(assignment.runs, sharding.row_count)  # the run index of each row
        self._is_padding = np.arange(sharding.row_count) >= len(assignment.runs)
        self._seeds = np.array([plan.axes.get_seed(run) for run in self._runs], np.int32)
        self._configs = self._stack_configs()
        metric_names = metrics_table.metric_names.tolist()
        self._metric_columns = [metric_names.index(name) for name in self._group.metric_names]
        self._log_iterations = metrics_table.log_iterations[self._runs[0]]
        self._milestone_period = plan.get_config(self._runs[0]).agent.milestone_period

        self.is_active = ~self._is_padding & (metrics_table.status[self._runs] == UNFINISHED)
        self.state: AgentState | None = None
        self._iteration = int(metrics_table.iterations[self._runs[0]])
        self._cached_iteration = self._iteration
        self._evaluation: ChunkedEvaluation | None = None
        self._have_ended_together = False

    @property
    def position(self) -> float:
        """The training progress, as a fractional number of log points."""
        log_indices = np.arange(len(self._log_iterations))
        return float(np.interp(self._iteration, self._log_iterations, log_indices))

    @property
    def iteration_length(self) -> float:
        """The change in `position` per iteration, before the first log point."""
        return 1 / (self._log_iterations[1] - self._log_iterations[0])

    @property
    def is_evaluating(self) -> bool:
        """Whether the batch is at a log point whose evaluation `train_until` has to complete."""
        return bool(self._metrics_table.awaits_evaluation[self._runs[self.is_active]].any())

    @property
    def is_unscored(self) -> np.ndarray:
        """The mask of the rows that `score_runs` has to complete."""
        return ~self._is_padding & self._metrics_table.awaits_score[self._runs]

    def precompile(self, executor: Executor, has_source_state: bool) -> None:
        """Starts to compile the programs that this batch will call."""
        is_from_seed = self._iteration == 0 and not has_source_state
        self._programs.precompile(executor, is_from_seed, self._options.eval_episodes)

    def init_state(self, load_source_state: StateLoader | None) -> None:
        """Sets `state` from the runs' checkpoints, or else `load_source_state`, or else seeds."""
        iteration_count = np.int32(self._log_iterations[-1] - self._iteration)
        is_resume = self._iteration > 0
        load_state = functools.partial(self._load_arrays, STATE) if is_resume else load_source_state
        saved_state = None
        with self._processes.propagate_errors():
            if load_state is not None:
                arrays = [load_state(run) for run in self._runs[self._local_rows]]
                saved_state = restore_pytree(
                    self._group.state_template, arrays, STATE, self._sharding.put_on_device
                )
        if is_resume:
            self.state = self._call_batched(
                run_functions.resume_training, iteration_count, saved_state
            )
        else:
            self.state = self._call_batched(
                run_functions.start_training, iteration_count, self._seeds, saved_state
            )
            if self._milestone_period:
                self._cache_milestone_policies(self.is_active)
        self._metrics_table.scores[self._runs] = np.nan
        self._metrics_table.awaits_score[self._runs] = False

    def train_until(self, position: float, evaluation_deadline: float) -> None:
        """Trains up to `position`, unless an evaluation lasts past `evaluation_deadline`.

        The results do not depend on how training is divided into calls.
        """
        log_iterations = self._log_iterations
        target = int(np.interp(position, np.arange(len(log_iterations)), log_iterations))
        if self.is_evaluating:
            self._process_log_point(evaluation_deadline)
        while self._iteration < target and self.is_active.any() and not self.is_evaluating:
            log_index = int(np.searchsorted(log_iterations, self._iteration, side="right")) - 1
            next_log_iteration = log_iterations[log_index + 1]
            next_episode_check = self._get_next_episode_check()
            end_iteration = int(min(target, next_log_iteration, next_episode_check))
            if self._milestone_period:
                end_iteration = min(end_iteration, self._get_next_milestone_check())
                milestone_counts = self._count_milestones()
            is_finite = self._run_iterations(end_iteration, log_index)
            if self._milestone_period:
                has_new_milestone = self._count_milestones() > milestone_counts
                self._cache_milestone_policies(self.is_active & has_new_milestone)

            runs = self._runs[self.is_active]
            agent = self._plan.get_config(runs[0]).agent
            agent.review(self._metrics_table.compute_partial_means(runs, log_index), final=False)
            if end_iteration == next_log_iteration:
                self._finalize_runs(~is_finite, DIVERGED)
                self._metrics_table.awaits_evaluation[self._runs[self.is_active]] = True
                self._process_log_point(evaluation_deadline)
            elif end_iteration == next_episode_check:
                has_max_episodes = self._has_max_episodes()
                self._finalize_runs(has_max_episodes & ~is_finite, DIVERGED)
                self._finalize_runs(has_max_episodes, "max_episodes")

    def pause_training(self) -> None:
        """Discards any evaluation in progress, and marks the active runs for `score_runs`."""
        self._evaluation = None
        needs_score = self._options.eval_episodes > 0
        self._metrics_table.awaits_score[self._runs[self.is_active]] = needs_score

    def score_runs(self, deadline: float) -> None:
        """Continues the final evaluation until it completes or `deadline` passes."""
        mask = self.is_unscored
        if self._evaluation is None:
            policies = self._get_final_policies()
            self._evaluation = self._start_evaluation(_FINAL_EVALUATION_INDEX, policies, mask)
        if (returns := self._evaluation.advance(deadline)) is None:
            return
        self._metrics_table.scores[self._runs[mask]] = returns[mask]
        self._metrics_table.awaits_score[self._runs[mask]] = False
        self._update_best_policies(mask & ~self.is_active, returns, self._evaluation.policies)
        self._evaluation = None

    def cache_live_checkpoints(self) -> None:
        """Copies the active runs to the cache, unless they have not trained since the last call."""
        if self._cached_iteration != self._iteration:
            self._cache_checkpoints(self.is_active)
            self._cached_iteration = self._iteration

    def get_live_reader(self) -> Callable[[CheckpointKey], Arrays | None]:
        """Returns a function that reads the current policy or state of an active run."""
        gathered_policies = None
        if self._processes.is_distributed:
            # Only the primary process calls the reader, but a gather requires every process.
            gathered_policies = jax.tree.map(gather_array, self._get_policies())
        return functools.partial(self._read_live_checkpoint, gathered_policies)

    # Training

    def _stack_configs(self) -> PyTree:
        """Returns the `[rows]` stacked `RunConfig`s, on the devices."""
        point_indices = [self._plan.axes.get_point_index(run) for run in self._runs]
        unique_points, row_to_point = np.unique(point_indices, return_inverse=True)
        local_points = row_to_point[self._local_rows]
        return jax.tree.map(
            lambda *leaves: self._sharding.put_on_device(np.stack(leaves)[local_points]),
            *(self._plan.configs[index] for index in unique_points),
        )

    def _call_batched[Output](
        self, function: Callable[..., Output], shared_arg: PyTree, *batched_args: PyTree
    ) -> Output:
        """Calls a function of `run_functions` on every row, and returns its stacked outputs."""
        return self._programs.call(function, shared_arg, self._configs, *batched_args)

    def _run_iterations(self, end_iteration: int, log_index: int) -> np.ndarray:
        """Trains up to `end_iteration`, and returns the mask of the finite policies.

        All of the iterations must belong to the log point `log_index`.
        """
        metrics_table, is_active = self._metrics_table, self.is_active
        sums = metrics_table.metric_accumulators[self._runs, log_index]
        accumulators = np.stack([sums, metrics_table.accumulator_remainders[self._runs]], axis=1)
        output = self._call_batched(
            run_functions.continue_training,
            np.int32(end_iteration - self._iteration),
            self.state,
            accumulators.take(self._metric_columns, axis=2),
        )
        self.state, self._iteration = output.state, end_iteration
        jax.copy_to_host_async((output.accumulator, output.is_finite))
        accumulators[:, :, self._metric_columns] = gather_array(output.accumulator)
        is_finite = gather_array(output.is_finite)

        runs, (sums, remainders) = self._runs[is_active], accumulators[is_active].swapaxes(0, 1)
        is_log_point = end_iteration >= self._log_iterations[log_index + 1]
        metrics_table.metric_accumulators[runs, log_index] = sums
        metrics_table.accumulator_remainders[runs] = 0 if is_log_point else remainders
        metrics_table.iterations[runs] = end_iteration
        return is_finite

    def _process_log_point(self, deadline: float) -> None:
        """Evaluates, takes snapshots and stops runs, unless the evaluation passes `deadline`."""
        options, metrics_table = self._options, self._metrics_table
        log_index = int(np.searchsorted(self._log_iterations, self._iteration)) - 1
        is_active = self.is_active
        if is_active.any() and metrics_table.crosses_interval(options.eval_every, log_index):
            if self._evaluation is None:
                policies = self._get_policies()
                self._evaluation = self._start_evaluation(log_index + 1, policies, is_active)
            if (returns := self._evaluation.advance(deadline)) is None:
                return
            metrics_table.eval_return[self._runs[is_active], log_index] = returns[is_active]
            self._update_best_policies(is_active, returns, self._evaluation.policies)
            self._evaluation = None
        metrics_table.awaits_evaluation[self._runs[is_active]] = False
        if metrics_table.crosses_interval(options.snapshot_every, log_index):
            kind = format_kind(SNAPSHOT, metrics_table.log_env_steps[log_index])
            self._cache_rows(kind, is_active, self._get_policies())
        if options.target_return is not None:
            metrics = metrics_table.compute_metrics(self._runs, slice(log_index, log_index + 1))
            returns = metrics["eval_return" if options.eval_every else "episode_return"][:, 0]
            self._finalize_runs(returns >= options.target_return, "target_return")
        if options.max_episodes is not None:
            self._finalize_runs(self._has_max_episodes(), "max_episodes")
        if log_index == len(metrics_table.log_env_steps) - 1:
            self._finalize_runs(self.is_active, FINISHED)

    def _finalize_runs(self, mask: np.ndarray, status: str) -> None:
        """Ends the active runs in `mask` with `status`."""
        mask = mask & self.is_active
        if not mask.any():
            return
        self._have_ended_together = np.array_equal(mask, ~self._is_padding)
        self._cache_checkpoints(mask)
        needs_score = status != DIVERGED and self._options.eval_episodes > 0
        self._metrics_table.awaits_score[self._runs[mask]] = needs_score
        self._metrics_table.status[self._runs[mask]] = status
        self.is_active = self.is_active & ~mask

    def _get_next_episode_check(self) -> float:
        """Returns the next iteration that checks `max_episodes`, at most 1/32 beyond this one."""
        if self._options.max_episodes is None:
            return math.inf
        interval = 2 ** max(0, self._iteration.bit_length() - 6)
        return self._iteration - self._iteration % interval + interval

    def _has_max_episodes(self) -> np.ndarray:
        """Returns the mask of the rows that have finished at least `max_episodes` episodes."""
        _, counts = np.moveaxis(self._metrics_table.get_episode_accumulators(self._runs), -1, 0)
        return counts.sum(axis=1, dtype=np.float64) >= (self._options.max_episodes or math.inf)

    def _get_next_milestone_check(self) -> int:
        """Returns the next iteration at which a row completes a `milestone_period`."""
        assert self.state is not None
        assert self._milestone_period is not None
        # With `init_from`, a state's counter includes the iterations of its source run.
        elapsed = gather_array(self.state.iteration) % self._milestone_period
        return self._iteration + self._milestone_period - int(elapsed.max())

    def _count_milestones(self) -> np.ndarray:
        counts = self._call_batched(run_functions.count_milestones, None, self.state)
        return gather_array(counts).copy()  # `counts` may alias a state that is donated next

    # Evaluation

    def _start_evaluation(
        self, evaluation_index: int, policies: Policy, mask: np.ndarray
    ) -> ChunkedEvaluation:
        options = run_functions.EvaluationOptions(
            self._options.eval_episodes, np.int32(evaluation_index)
        )
        return ChunkedEvaluation(
            self._call_batched, self._processes, options, self._seeds, policies, mask
        )

    def _get_policies(self) -> Policy:
        return self._call_batched(run_functions.get_policy, None, self.state)

    def _get_final_policies(self) -> Policy:
        """Returns `[rows]` policies, with each unscored run's policy as it was when it stopped."""
        mask = self.is_unscored
        is_current = self._metrics_table.iterations[self._runs[mask]] == self._iteration
        if self.state is not None and is_current.all():
            return self._get_policies()
        runs = np.where(mask, self._runs, self._runs[mask][0])[self._local_rows]
        with self._processes.propagate_errors():
            arrays = [self._load_arrays(POLICY, run) for run in runs]
            return restore_pytree(
                self._group.policy_template, arrays, POLICY, self._sharding.put_on_device
            )

    def _update_best_policies(
        self, mask: np.ndarray, returns: np.ndarray, policies: Policy
    ) -> None:
        best_scores = self._metrics_table.best_scores
        is_best = mask & (returns >= np.nan_to_num(best_scores[self._runs], nan=-np.inf))
        if is_best.any():
            best_scores[self._runs[is_best]] = returns[is_best]
            self._cache_rows(BEST, is_best, policies)

    # Checkpoints

    def _load_arrays(self, kind: str, run_index: int) -> Arrays:
        """Returns a checkpoint, or no arrays if it is missing, which `restore_pytree` reports."""
        return self._checkpoint_cache.get(kind, run_index) or {}

    def _read_live_checkpoint(
        self, gathered_policies: Policy | None, key: CheckpointKey
    ) -> Arrays | None:
        kind, run_index = key
        rows = np.flatnonzero(self.is_active & (self._runs == run_index)).tolist()
        if not rows or kind not in (POLICY, STATE):
            return None
        if kind == STATE and self._processes.is_distributed:
            raise ConfigError(
                "with several processes, a logger can read run.policy() but not run.state()"
            )
        tree = self.state if kind == STATE else gathered_policies or self._get_policies()
        return copy_batch_rows(tree, rows, gather_array)[0]

    def _cache_checkpoints(self, mask: np.ndarray) -> None:
        """Copies the state, policy and episode log of the rows in `mask` to the host."""
        if not mask.any():
            return
        if self._sharding.data_parallel:
            self._cache_rows(STATE, mask, self.state)
        else:  # each process saves its local states, since all of them may not fit on one host
            rows = np.flatnonzero(mask[self._local_rows])
            runs = self._runs[self._local_rows][rows].tolist()
            states = self._extract_rows(self.state, rows, get_local_rows)
            self._checkpoint_cache.put(STATE, runs, states, to_save=True)
        self._cache_rows(POLICY, mask, self._get_policies())
        if self._options.episode_log:
            log = jax.tree.map(gather_array, find_episode_log(self.state).replace(inner=None))
            for row in np.flatnonzero(mask):
                episodes = get_latest_episodes(log, int(row), self._options.episode_log)
                self._metrics_table.episodes[self._runs[row], : len(episodes)] = episodes

    def _cache_milestone_policies(self, mask: np.ndarray) -> None:
        if mask.any():
            policies = self._get_policies()
            env_steps = self._iteration * self._metrics_table.steps_per_iteration[self._runs[0]]
            self._cache_rows(format_kind(MILESTONE, env_steps), mask, policies)
            self._cache_rows(BEST, mask, policies)

    def _cache_rows(self, kind: str, mask: np.ndarray, tree: PyTree) -> None:
        """Caches the rows of `tree` in `mask` in every process. The primary process saves them."""
        checkpoints = self._extract_rows(tree, np.flatnonzero(mask), gather_array)
        runs = self._runs[mask].tolist()
        self._checkpoint_cache.put(kind, runs, checkpoints, to_save=self._processes.is_primary)

    def _extract_rows(
        self, tree: PyTree, rows: np.ndarray, to_host: Callable[[jax.Array], np.ndarray]
    ) -> Sequence[CheckpointArrays]:
        if not self._have_ended_together:
            return copy_batch_rows(tree, rows, to_host)
        # Transferring many replay buffers from a GPU can take longer than training, and few are
        # ever read.
        is_lazy = not self._processes.is_distributed and has_spare_memory(self._sharding.devices)
        return view_batch_rows(tree, rows, to_host, is_lazy)


def open_run_batches(
    plan: ExperimentPlan,
    stage: ExecutionStage,
    metrics_table: MetricsTable,
    checkpoint_cache: CheckpointCache,
) -> list[RunBatch]:
    """Returns the batches of a stage's unfinished or unscored runs.

    After a resume, the runs of one assignment may differ in progress and need several batches.
    """
    batches = []
    programs: dict[int, BatchPrograms] = {}  # by group, whose batches all have one layout
    for assignment in stage:
        group = assignment.group
        if id(group) not in programs:
            config = plan.get_config(group.runs[0])
            programs[id(group)] = BatchPrograms(group, config, assignment.sharding)
        runs_by_progress: dict[Hashable, list[int]] = {}
        for run in assignment.runs:
            if metrics_table.status[run] == UNFINISHED:
                progress = metrics_table.iterations[run], metrics_table.awaits_evaluation[run]
                runs_by_progress.setdefault(progress, []).append(run)
            elif metrics_table.awaits_score[run]:
                runs_by_progress.setdefault("unscored", []).append(run)
        for runs in runs_by_progress.values():
            subset = dataclasses.replace(assignment, runs=runs)
            batches.append(
                RunBatch(plan, subset, programs[id(group)], metrics_table, checkpoint_cache)
            )
    return batches
