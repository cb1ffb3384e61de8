"""`train`, a pure function that works under `jit`, `vmap` and `shard_map`, and its stages."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl._jax.carry_packing import CarryPacker
from purejaxrl._jax.compilation import jit_with_cpu_options
from purejaxrl._jax.rng_hoisting import loop_with_hoisted_rng
from purejaxrl.agents import Agent, AgentState
from purejaxrl.agents.base import MAX_ITERATIONS
from purejaxrl.envs import Env
from purejaxrl.envs.base import validate_env
from purejaxrl.errors import ConfigError, summarize_error
from purejaxrl.games import validate_game
from purejaxrl.keys import make_key, to_typed_key
from purejaxrl.metrics import Mean, Total, add_compensated
from purejaxrl.policies.base import Policy
from purejaxrl.sharding import check_data_parallel, select_devices, wrap_data_parallel
from purejaxrl.type_aliases import Device, PRNGKey
from purejaxrl.unused_settings import Variant, find_traced_usage, require_used_settings
from purejaxrl.validation import validate_bool, validate_int

# An iteration of up to this many steps samples so few random numbers that it is faster to sample
# for several iterations at once.
MAX_HOISTED_ITERATION_STEPS = 256
MAX_ITERATION_STEPS = 2**31 - 1

# For each metric, a `[..., 2]` array of its total and its count. A `Total` has a negative count.
type MetricSums = dict[str, Array]
type _TrainOutputs = tuple[AgentState, Policy, dict[str, Array]]


class TrainResult(struct.PyTreeNode):
    """The result of `train`.

    Attributes:
        state: The agent's final state. Pass it to `train` as `state` to resume training.
        policy: The final policy.
        metrics: For each metric, its `[log_points]` means over the iterations since the previous
            log point. `metrics["env_steps"]` has the step count at each log point.
        env_steps: The number of environment steps that this call took, which is static.
    """

    state: AgentState
    policy: Policy
    metrics: dict[str, Array]
    env_steps: int = struct.field(pytree_node=False)


def train(
    agent: Agent,
    env: Env,
    key: PRNGKey,
    env_steps: float,
    *,
    state: AgentState | None = None,
    log_points: int = 100,
    data_parallel: bool | Sequence[Device] = False,
    allow_unused: bool = False,
) -> TrainResult:
    """Trains one agent in one compiled program.

    This is a pure function, so it works under `jit`, `vmap` and `shard_map`.

    Args:
        agent: The algorithm and its hyperparameters.
        env: An environment or a game from `make`.
        key: One random key.
        env_steps: The budget of environment steps, which is static. It is rounded down to a
            multiple of `agent.steps_per_iteration`.
        state: The state of an earlier result, to resume from. Schedules then end with the new
            budget. The same `key` continues the same random stream, and another starts a new one.
        log_points: The length of each metric. It is reduced to the number of iterations.
        data_parallel: Whether to shard the environments and the batches over all devices, or the
            devices to shard them over.
        allow_unused: Whether to accept a changed setting that has no effect.

    Returns:
        The final state and policy, the `[log_points]` metrics, and the number of steps taken.

    Raises:
        ConfigError: If an argument or a hyperparameter is invalid, if `state` does not match
            `agent` and `env`, or if a changed setting has no effect. It is raised before compiling.
    """
    agent, iteration_counts = plan_iterations(
        agent, env, env_steps, log_points, from_scratch=state is None
    )
    if not isinstance(state, AgentState | None):
        raise ConfigError(f"state must be an earlier result's state, got a {type(state).__name__}")
    devices = None
    is_device_list = isinstance(data_parallel, Sequence)
    if is_device_list or validate_bool("data_parallel", data_parallel):
        devices = select_devices(data_parallel if is_device_list else None)
        check_data_parallel(agent, devices)
    key = to_typed_key(key)
    if not validate_bool("allow_unused", allow_unused):
        usage = find_traced_usage(trace_programs(agent, env))
        require_used_settings([Variant([(agent, env)], usage)])
    state, policy, metrics = _get_jitted_train(devices)(agent, env, key, state, iteration_counts)
    log_env_steps = np.cumsum(iteration_counts, dtype=np.int64) * agent.steps_per_iteration
    metrics["env_steps"] = jnp.asarray(log_env_steps.astype(np.float32))
    return TrainResult(state, policy, metrics, int(log_env_steps[-1]))


def plan_iterations(
    agent: Agent, env: Env, env_steps: float, log_points: int, from_scratch: bool = True
) -> tuple[Agent, np.ndarray]:
    """Returns the validated agent, and the number of iterations that each log point covers.

    The agent checks the budget only if `from_scratch`, since a resumed run has had its warm-up.
    """
    validate_agent_and_env(agent, env)
    agent = agent.validate(env)
    iteration_steps = agent.steps_per_iteration
    budget = validate_int("env_steps", env_steps, maximum=MAX_ITERATIONS * iteration_steps)
    iteration_count = budget // iteration_steps
    if iteration_steps > MAX_ITERATION_STEPS:
        raise ConfigError(
            f"an iteration has {iteration_steps} steps, and the limit is {MAX_ITERATION_STEPS}; "
            "lower num_envs or num_steps"
        )
    if iteration_count < 1:
        raise ConfigError(
            f"env_steps={budget} is less than one iteration of {iteration_steps} steps"
        )
    if from_scratch:
        agent.check_budget(iteration_count * iteration_steps)
    log_points = min(validate_int("log_points", log_points), iteration_count)
    return agent, np.diff(compute_log_iterations(iteration_count, log_points)).astype(np.int32)


def validate_agent_and_env(agent: object, env: object) -> None:
    """Raises `ConfigError` unless `agent` is an `Agent` and `env` is of the kind that it needs."""
    if not isinstance(agent, Agent):
        raise ConfigError(f"agent must be an instance such as prl.PPO(), got {agent!r}")
    if agent.plays_games:
        validate_game(env, type(agent).__name__)
    else:
        validate_env(env)


def compute_log_iterations(iteration_count: int | np.ndarray, log_points: int) -> np.ndarray:
    """Returns `log_points + 1` integers from 0 to `iteration_count`, spaced evenly."""
    return np.arange(log_points + 1, dtype=np.int64) * iteration_count // log_points


def init_training_state(
    agent: Agent, env: Env, key: PRNGKey, iteration_count: Array, state: AgentState | None = None
) -> AgentState:
    """Returns `state`, or else an initial state, with its horizon `iteration_count` ahead."""
    init_key, run_key = jax.random.split(key)
    if state is None:
        state = _init_state(agent, env, init_key)
    else:
        _check_state_shapes(state, _init_state.eval_shape(agent, env, init_key))
    return state.replace(key=run_key, horizon=state.iteration + iteration_count)


class _LoopCarry(NamedTuple):
    state: AgentState
    accumulator: Array


def run_iterations(
    agent: Agent, env: Env, state: AgentState, iteration_count: Array, accumulator: Array
) -> tuple[AgentState, Array]:
    """Returns the state after a traced number of iterations, and `accumulator` plus their metrics.

    `accumulator` is a `[2, metric_count, 2]` compensated sum, in the order of `get_metric_names`.
    It is a single array so that updating it takes one small kernel for each iteration.
    """

    def run_step(carry: _LoopCarry, iteration: Array) -> _LoopCarry:
        state, sums = run_iteration(agent, env, carry.state.replace(iteration=iteration))
        terms = jnp.array([sums[name] for name in sorted(sums)]).reshape(accumulator.shape[1:])
        return _LoopCarry(state, add_compensated(carry.accumulator, terms))

    carry = _LoopCarry(state, accumulator)
    if agent.steps_per_iteration <= MAX_HOISTED_ITERATION_STEPS:
        packer = CarryPacker(carry, run_iteration.trace(agent, env, state).jaxpr.jaxpr)
        packed_carry = loop_with_hoisted_rng(
            lambda packed, iteration: packer.pack(run_step(packer.unpack(packed), iteration)),
            packer.pack(carry),
            state.iteration,
            iteration_count,
        )
        carry = packer.unpack(packed_carry)
    else:
        carry = jax.lax.fori_loop(
            0, iteration_count, lambda _, carry: run_step(carry, carry.state.iteration), carry
        )
    # Under `vmap` a packed counter is batched, and this one must not be.
    return carry.state.replace(iteration=state.iteration + iteration_count), carry.accumulator


@jax.jit  # so that `get_metric_names` and the training loop share one cached trace
def run_iteration(agent: Agent, env: Env, state: AgentState) -> tuple[AgentState, MetricSums]:
    """Returns the state after one `agent.step`, and each metric's total and count."""
    state, metrics = agent.step(env, state)
    sums = {}
    for name, metric in metrics.items():
        if isinstance(metric, Total):
            metric = Mean(metric.amount, jnp.float32(-1))
        total_and_count = (metric.total, metric.count) if isinstance(metric, Mean) else (metric, 1)
        sums[name] = jnp.array(total_and_count, jnp.float32)
    return state, sums


def get_metric_names(agent: Agent, env: Env, state: AgentState) -> list[str]:
    """Returns the sorted names of the metrics that the agent reports."""
    _, sums = run_iteration.eval_shape(agent, env, state)
    return sorted(sums)


def compute_metric_means[Values: (Array, np.ndarray)](
    sums: Mapping[str, Values],
) -> dict[str, Values]:
    """Returns each metric's mean, which is NaN where its count is 0, and the `episodes` count."""
    metrics: dict[str, Values] = {}
    for name, total_and_count in sums.items():
        total, count = total_and_count[..., 0], total_and_count[..., 1]
        is_total = count < 0
        metrics[name] = total / total_and_count.__array_namespace__().where(is_total, 1.0, count)
    if "episode_return" in sums:
        metrics["episodes"] = sums["episode_return"][..., 1]
    return metrics


def trace_initialization(agent: Agent, env: Env) -> jax.stages.Traced:
    """Returns the trace of `init_state_and_policy`, which training reuses."""
    with _report_overflow(agent, env):
        return init_state_and_policy.trace(agent, env)


def trace_programs(agent: Agent, env: Env) -> tuple[jax.stages.Traced, jax.stages.Traced]:
    """Returns the traces of `init_state_and_policy` and `run_iteration`, which training reuses."""
    initialization = trace_initialization(agent, env)
    state, _ = initialization.out_info
    with _report_overflow(agent, env):
        return initialization, run_iteration.trace(agent, env, state)


@contextlib.contextmanager
def _report_overflow(agent: Agent, env: Env) -> Iterator[None]:
    try:
        yield
    except OverflowError as error:
        raise ConfigError(
            f"an array of {type(agent).__name__} on {env.name} is too large for int32 indices; "
            f"lower a size or max_steps_in_episode ({summarize_error(error)[:100]})"
        ) from error


@jax.jit  # to cache the trace; it is never compiled
def init_state_and_policy(agent: Agent, env: Env) -> tuple[AgentState, Policy]:
    """Returns an initial state and its policy, for callers that need their shapes."""
    state = init_training_state(agent, env, make_key(0), jnp.int32(1))
    return state, agent.policy(env, state)


@jax.jit  # to cache the trace
def _init_state(agent: Agent, env: Env, key: PRNGKey) -> AgentState:
    return agent.init(env, key)


@functools.cache
def _get_jitted_train(devices: tuple[Device, ...] | None) -> Callable[..., _TrainOutputs]:
    """Returns `_train`, jitted, and data-parallel over `devices` unless that is None."""
    if devices is None:
        return jit_with_cpu_options(_train)
    return jit_with_cpu_options(wrap_data_parallel(_train, devices), devices[0])


def _train(
    agent: Agent, env: Env, key: PRNGKey, state: AgentState | None, iteration_counts: Array
) -> _TrainOutputs:
    state = init_training_state(agent, env, key, iteration_counts.sum(dtype=jnp.int32), state)
    metric_names = get_metric_names(agent, env, state)
    zero_accumulator = jnp.zeros((2, len(metric_names), 2), jnp.float32)
    run_to_log_point = functools.partial(run_iterations, agent, env, accumulator=zero_accumulator)
    state, accumulators = jax.lax.scan(run_to_log_point, state, iteration_counts)
    sums = {name: accumulators[:, 0, index] for index, name in enumerate(metric_names)}
    return state, agent.policy(env, state), compute_metric_means(sums)


def _check_state_shapes(state: AgentState, template: AgentState) -> None:
    """Raises `ConfigError` unless `state` has the same leaves and shapes as `template`."""
    actual, expected = _get_shapes_by_path(state), _get_shapes_by_path(template)
    for path in expected | actual:
        if actual.get(path) != expected.get(path):
            raise ConfigError(
                f"state does not fit this agent and environment: state{path} is "
                f"{actual.get(path, 'missing')}, but should be {expected.get(path, 'absent')}"
            )


def _get_shapes_by_path(state: AgentState) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}
