"""The compiled programs of a run batch, which compile concurrently before they are needed."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future

import jax
import numpy as np

from purejaxrl._jax.compilation import use_target_device
from purejaxrl._jax.persistent_cache import compile_and_serialize, deserialize_program
from purejaxrl.experiments.execution import run_functions
from purejaxrl.experiments.execution.plan import CompilationGroup, RunConfig
from purejaxrl.experiments.execution.scheduler import BatchSharding, jit_over_runs
from purejaxrl.experiments.execution.trace_cache import CacheEntry
from purejaxrl.type_aliases import PyTree

type RunFunction = Callable[..., PyTree]


class BatchPrograms:
    """Calls the functions of `run_functions` for all batches of one group and one layout.

    Args:
        group: The runs' compilation group.
        config: The config of any one of them.
        sharding: The layout of the batches.
    """

    def __init__(self, group: CompilationGroup, config: RunConfig, sharding: BatchSharding) -> None:
        self._group = group
        self._config = config
        self._sharding = sharding
        self._compiled: dict[RunFunction, Future[jax.stages.Compiled]] = {}

    def call[Output](self, function: Callable[..., Output], *args: PyTree) -> Output:
        """Returns the stacked outputs of `function(shared_arg, configs, *batched_args)`."""
        if future := self._compiled.get(function):
            program = future.result()
            try:
                return program(*args)
            except TypeError:  # a custom state has changed a dtype, which `jit` compiles anew for
                self._compiled.pop(function, None)
        with use_target_device(self._sharding.devices[0]):  # this context is thread-local
            return self._jit(function)(*args)

    def precompile(self, executor: Executor, is_from_seed: bool, eval_episodes: int) -> None:
        """Lowers the programs that training and scoring need, and compiles them on `executor`.

        With several devices it does nothing, since XLA then chooses the layout of some arguments.
        """
        if self._compiled or len(self._sharding.devices) > 1 or jax.config.jax_disable_jit:
            return
        group, row_count = self._group, self._sharding.row_count
        state, policy, evaluation = jax.tree.map(
            self._add_row_axis,
            (group.state_template, group.policy_template, group.evaluation_template),
        )
        index, seeds = np.int32(0), np.zeros(row_count, np.int32)
        accumulators = np.zeros((row_count, 2, len(group.metric_names), 2), np.float32)
        submit = functools.partial(self._submit, executor)

        # The slowest to compile is first.
        training_output = run_functions.TrainingOutput(state, *_PLACEHOLDERS)
        submit(run_functions.continue_training, training_output, index, state, accumulators)
        if is_from_seed:
            submit(run_functions.start_training, state, index, seeds, None)
        submit(run_functions.get_policy, policy, None, state)
        if eval_episodes:
            output = run_functions.EvaluationOutput(evaluation, *_PLACEHOLDERS)
            step_range, is_active = np.zeros(2, np.int32), np.ones(row_count, bool)
            submit(
                run_functions.continue_evaluation, output, step_range, policy, evaluation, is_active
            )
            options = run_functions.EvaluationOptions(eval_episodes, index)
            submit(run_functions.start_evaluation, evaluation, options, seeds, policy)

    def _submit(
        self,
        executor: Executor,
        function: RunFunction,
        output: PyTree,
        shared_arg: PyTree,
        *batched_args: PyTree,
    ) -> None:
        """Starts to load or compile `function`, whose result has the structure of `output`."""
        args = shared_arg, jax.tree.map(self._add_row_axis, self._config), *batched_args
        device = self._sharding.devices[0]
        with use_target_device(device):
            entry = CacheEntry(
                self._config, function.__name__, self._sharding, jax.tree.flatten(args)
            )
            if (serialized := entry.read()) is not None:
                task = functools.partial(deserialize_program, serialized, args, output, device)
            else:  # lowered in this thread, where the caller's JAX options apply
                task = functools.partial(_compile, self._jit(function).lower(*args), entry)
        self._compiled[function] = executor.submit(task)

    def _jit(self, function: RunFunction) -> jax.stages.Wrapped:
        donate = function is run_functions.continue_training
        return jit_over_runs(function, self._sharding, donate)

    def _add_row_axis(self, leaf: jax.ShapeDtypeStruct | np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self._sharding.row_count, *leaf.shape),
            leaf.dtype,
            sharding=self._sharding.array_sharding,
            weak_type=getattr(leaf, "weak_type", False),
        )


_PLACEHOLDERS: tuple[PyTree, PyTree] = (0, 0)  # for the two array fields of an output


def _compile(lowered: jax.stages.Lowered, entry: CacheEntry) -> jax.stages.Compiled:
    if not entry.is_enabled:
        return lowered.compile()
    program, serialized = compile_and_serialize(lowered)
    if serialized is not None:
        entry.write(serialized)
    return program
