"""Evaluation in short compiled calls, so that it does not delay signals, deadlines or saves."""

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from purejaxrl.evaluation import MAX_STEPS
from purejaxrl.experiments.execution import run_functions
from purejaxrl.experiments.execution.distributed import ProcessGroup, gather_array
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import PyTree

CHUNK_SECONDS = 0.25
FIRST_CHUNK_STEPS = 8
MAX_CHUNK_GROWTH = 8.0


class BatchCaller(Protocol):
    """Calls a function of `run_functions` on every row of a batch, with each row's config."""

    def __call__[Output](
        self, function: Callable[..., Output], shared_arg: PyTree, *batched_args: PyTree
    ) -> Output:
        """Returns the outputs of `function`, stacked along a leading axis."""


class ChunkedEvaluation:
    """Computes the mean return of each policy in a batch, independently of the chunk size.

    Args:
        call_batched: Calls a function on every row of the batch.
        processes: The processes that share the batch.
        options: The episodes to evaluate on.
        seeds: `[rows]` seeds.
        policies: `[rows]` stacked policies.
        is_active: `bool[rows]`, true for the rows whose returns are required.
    """

    def __init__(
        self,
        call_batched: BatchCaller,
        processes: ProcessGroup,
        options: run_functions.EvaluationOptions,
        seeds: np.ndarray,
        policies: Policy,
        is_active: np.ndarray,
    ) -> None:
        self.policies = policies
        self._call_batched = call_batched
        self._processes = processes
        self._is_active = is_active
        self._state = call_batched(run_functions.start_evaluation, options, seeds, policies)
        self._step_index = 0
        self._chunk_steps = FIRST_CHUNK_STEPS

    def advance(self, deadline: float) -> np.ndarray | None:
        """Returns `[rows]` mean returns, or None if `time.monotonic` passes `deadline` first."""
        while True:
            start_time = time.monotonic()
            stop_index = min(self._step_index + self._chunk_steps, MAX_STEPS)
            self._state, is_running, mean_returns = self._call_batched(
                run_functions.continue_evaluation,
                np.array([self._step_index, stop_index], np.int32),
                self.policies,
                self._state,
                self._is_active,
            )
            if not gather_array(is_running).any():
                return gather_array(mean_returns)
            now = time.monotonic()
            seconds, has_timed_out = self._processes.all_reduce_max(
                now - start_time, now >= deadline
            )
            growth = np.clip(CHUNK_SECONDS / (seconds + 1e-9), 1, MAX_CHUNK_GROWTH)
            self._step_index, self._chunk_steps = stop_index, int(self._chunk_steps * growth)
            if has_timed_out:
                return None
