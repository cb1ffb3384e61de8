"""Detects which gymnax 0.x conventions an environment follows, and selects its adapters."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from purejaxrl.envs.adapters.gymnax_legacy.auto_reset import AutoResetEnv
from purejaxrl.envs.adapters.gymnax_legacy.five_value import FiveValueEnv
from purejaxrl.envs.adapters.gymnax_legacy.random_episodes import (
    RandomEpisodes,
    collect_random_episodes,
)
from purejaxrl.envs.adapters.gymnax_legacy.step_counter import is_time_step_count
from purejaxrl.envs.adapters.gymnax_legacy.time_limit import choose_limit, has_added_limit
from purejaxrl.envs.adapters.gymnax_legacy.transition import StepDataflow, StepMethod
from purejaxrl.envs.adapters.simulator import Simulator, replace_limit
from purejaxrl.envs.adapters.space_inference import (
    infer_action_space,
    report_trace_errors,
    trace_first_step,
)
from purejaxrl.envs.adapters.wrapper_chain import copy_layer, list_layers, replace_layer
from purejaxrl.errors import ConfigError
from purejaxrl.keys import make_key
from purejaxrl.type_aliases import EnvParams, PyTree

# The time limit of the random episodes that detect resets. It is short, so that they reach it.
_PROBE_LIMIT = 8


class Adaptation(NamedTuple):
    """An environment, prepared for `GymnaxEnv`."""

    simulator: Simulator  # the object that a run directory records
    adapted: Simulator  # `simulator` inside any adapters, so that it has gymnax 1.x's interface
    params: EnvParams
    is_limit_chosen: bool  # whether `params.max_steps_in_episode` replaces a placeholder


def adapt_legacy_code(
    simulator: Simulator, params: EnvParams, is_limit_undeclared: bool
) -> Adaptation:
    """Returns `simulator` with the adapters that it needs. The argument is not modified.

    Args:
        simulator: A gymnax environment of any version, with any wrappers.
        params: Its parameters, which may be traced.
        is_limit_undeclared: Whether `max_steps_in_episode` is a placeholder to replace.
    """
    simulator = _add_is_terminated(simulator, params)
    adapted = simulator
    # The layer that contains the gymnax 0.x code, and its method that takes a step.
    legacy_step: tuple[Simulator, StepMethod] | None = None
    if (subclass := _find_user_subclass(simulator)) is not None:
        legacy_step = subclass, "step_env"
        adapted = _adapt_subclass(simulator, subclass, params)
    try:
        adapted, value_count = _count_step_values(adapted, params)
    except ConfigError:
        if adapted is simulator or not _can_trace(simulator, params):
            raise
        # A wrapper calls `step_env` itself, and so bypasses the adapter's step counter.
        adapted, value_count = _count_step_values(simulator, params)
    if value_count == 5:
        simulator, adapted = FiveValueEnv(simulator), FiveValueEnv(adapted)
    layers = list_layers(adapted)
    five_value = next((layer for layer in layers if isinstance(layer, FiveValueEnv)), None)
    if legacy_step is None and five_value is not None:
        legacy_step = five_value._env, "step"
    if legacy_step is None and has_added_limit(params):
        raise ConfigError(
            "params must have the field max_steps_in_episode, since the environment's step "
            "returns six values and so must truncate its episodes there"
        )
    is_limit_chosen = legacy_step is not None and is_limit_undeclared
    if legacy_step is not None and is_limit_chosen:
        params = replace_limit(params, _resolve_limit(*legacy_step, params))
    if five_value is not None:
        replacement = _adapt_five_value(five_value._env, params)
        adapted = replace_layer(adapted, five_value, replacement)
    return Adaptation(simulator, adapted, params, is_limit_chosen)


def _is_inherited(env: Simulator, method_name: str) -> bool:
    """Returns whether `env` inherits the method from gymnax's `Environment` unchanged."""
    method = getattr(type(env), method_name, None)
    is_gymnax_default = getattr(method, "__module__", "") == "gymnax.environments.environment"
    return is_gymnax_default and method_name not in vars(env)


def _find_user_subclass(simulator: Simulator) -> Simulator | None:
    """Returns the layer that inherits gymnax's `step`, unless it is known to be gymnax 1.x code."""
    for layer in list_layers(simulator):
        if _is_inherited(layer, "step") and _is_inherited(layer, "is_truncated"):
            is_built_in = type(layer).__module__.startswith(("gymnax.", "purejaxrl."))
            return None if is_built_in else layer
    return None


def _has_user_method(env: Simulator, method_name: str) -> bool:
    """Returns whether the class of `env` has a method that does not come from gymnax."""
    method = getattr(type(env), method_name, None)
    return method is not None and not getattr(method, "__module__", "").startswith("gymnax.")


def _trace_dataflow(env: Simulator, method: StepMethod, params: EnvParams) -> StepDataflow:
    action = infer_action_space(env, params).zero()
    with report_trace_errors():
        key = make_key(0)
        _, state = jax.eval_shape(lambda *arguments: env.reset(*arguments), key, params)
        return StepDataflow(env, method, key, state, action, params)


def _add_is_terminated(simulator: Simulator, params: EnvParams) -> Simulator:
    """Returns `simulator` with `is_terminated` as an alias of `is_terminal`, if its step needs one.

    gymnax 0.x code calls `discount`, which in gymnax 1.x calls `is_terminated`.
    """
    for layer in list_layers(simulator):
        if _has_user_method(layer, "is_terminal") and _is_inherited(layer, "is_terminated"):
            try:
                _trace_dataflow(layer, "step_env", params)
            except ConfigError:
                return replace_layer(simulator, layer, _copy_with_is_terminated(layer))
    return simulator


def _copy_with_is_terminated(layer: Simulator) -> Simulator:
    copy = copy_layer(layer)
    vars(copy)["is_terminated"] = copy.is_terminal  # type: ignore[attr-defined]
    return copy


def _adapt_subclass(simulator: Simulator, subclass: Simulator, params: EnvParams) -> Simulator:
    """Replaces the inherited `step` of `subclass` if that would fail, or misreport the limit."""
    dataflow = _trace_dataflow(subclass, "step_env", params)
    initial_observation, initial_state = jax.eval_shape(subclass.reset, make_key(0), params)
    initial_dtypes = _list_dtypes(initial_observation, initial_state)
    stepped_dtypes = _list_dtypes(dataflow.shapes["observation"], dataflow.shapes["state"])
    changes_dtypes = initial_dtypes != stepped_dtypes
    adds_step_counter = has_added_limit(params) or not hasattr(initial_state, "time")
    done_reads_limit = reports_truncation = False
    if not _has_user_method(subclass, "is_terminated"):
        with report_trace_errors():
            adds_step_counter = adds_step_counter or not is_time_step_count(
                subclass, initial_state, params
            )
        # A static limit may determine a shape, so it is disabled only in code known to be 0.x.
        reads_limit = dataflow.reads_limit("done")
        done_reads_limit = (
            _has_user_method(subclass, "is_terminal") if reads_limit is None else reads_limit
        )
        reports_truncation = "truncated" in dataflow.shapes["info"]
    if not (adds_step_counter or done_reads_limit or reports_truncation or changes_dtypes):
        return simulator
    adapter = AutoResetEnv(subclass, "step_env", adds_step_counter, done_reads_limit)
    return replace_layer(simulator, subclass, adapter)


def _list_dtypes(*trees: PyTree) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(trees)]


def _can_trace(simulator: Simulator, params: EnvParams) -> bool:
    try:
        trace_first_step(simulator, params, infer_action_space(simulator, params))
    except ConfigError:
        return False
    return True


def _count_step_values(simulator: Simulator, params: EnvParams) -> tuple[Simulator, int]:
    """Returns the environment and the number of values that its `step` returns.

    A five-value wrapper cannot unpack the six values of the environment inside it, so that
    environment is wrapped in gymnax's five-value interface.
    """
    space = infer_action_space(simulator, params)
    try:
        return simulator, len(trace_first_step(simulator, params, space).step_results)
    except ConfigError as error:
        six_value_layers = (
            layer
            for layer in list(list_layers(simulator))[1:]
            if isinstance(layer, AutoResetEnv) or _is_inherited(layer, "step")
        )
        inner_layer = next(six_value_layers, None)
        if "too many values to unpack" not in str(error) or not inner_layer:
            raise
    simulator = replace_layer(simulator, inner_layer, _wrap_as_five_value(inner_layer))
    return simulator, len(trace_first_step(simulator, params, space).step_results)


@functools.lru_cache(maxsize=256)  # gymnax's wrappers compare by identity
def _wrap_as_five_value(env: Simulator) -> Simulator:
    from gymnax.wrappers.compat import LegacyStepAPIWrapper  # deferred: it starts the JAX backend

    return LegacyStepAPIWrapper(env)


def _resolve_limit(env: Simulator, method: StepMethod, params: EnvParams) -> int | jax.Array:
    """Returns 1 if that is the limit and the code depends on it, and otherwise a chosen limit."""
    dataflow = _trace_dataflow(env, method, params)
    if params.max_steps_in_episode == 1:
        is_gymnax_1_code = method == "step_env" and not _has_user_method(env, "is_terminal")
        (done,) = dataflow.fold_constants(["done"])
        has_one_step = done is not None and (bool(done) or is_gymnax_1_code)
        if has_one_step or dataflow.reads_limit("done") or _has_user_method(env, "is_terminated"):
            return 1
    return choose_limit(env, method, dataflow, params)


def _adapt_five_value(env: Simulator, params: EnvParams) -> Simulator:
    """Returns `env` in the adapter for its reset behaviour and its use of the time limit."""
    dataflow = _trace_dataflow(env, "step", params)
    done_reads_limit = dataflow.reads_limit("done") is not False
    is_reset_proven = dataflow.selects_reset() and (
        dataflow.discards_state()
        or any(_discards_state(layer, params) for layer in list(list_layers(env))[1:])
    )
    may_observe_limit = done_reads_limit and dataflow.reads_limit("final_view") is not False
    if (is_reset_proven and not may_observe_limit) or not dataflow.can_end():
        return FiveValueEnv(env)
    probe_params = replace_limit(params, _PROBE_LIMIT)
    episodes = collect_random_episodes(env, "step", probe_params, may_observe_limit)
    if not (is_reset_proven or _resets_on_done(episodes, dataflow)):
        return AutoResetEnv(env, "step", adds_step_counter=True, done_reads_limit=done_reads_limit)
    observes_limit = bool(episodes.observes_limit.any())
    if observes_limit and not dataflow.depends_on("final_view", dataflow.find_disjuncts("done")):
        raise ConfigError(
            "the observation depends on max_steps_in_episode, and step resets inside a loop or a "
            "branch, so the final observation cannot be recovered; return gymnax 1.x's six "
            "values from step, with info['final_observation']"
        )
    return FiveValueEnv(env, observes_limit)


def _discards_state(inner_layer: Simulator, params: EnvParams) -> bool:
    """Returns whether a layer resets, although the wrappers around it may keep their statistics."""
    try:
        return _trace_dataflow(inner_layer, "step", params).discards_state()
    except ConfigError:  # Its wrapper calls it with different arguments.
        return False


def _resets_on_done(episodes: RandomEpisodes, dataflow: StepDataflow) -> bool:
    """Returns whether the step that returns `done` also returns a new episode's state.

    Inconclusive evidence gives False. A redundant reset loses only the final observation at a time
    limit that the step applies, and such a step has a counter that restarts.
    """
    if not episodes.ended.any():
        return dataflow.selects_reset()
    if not episodes.restarts_counter():
        return episodes.restores_state(include_random=True)
    # Statistics may persist across a reset. But a counter that always wraps at the same step may
    # be periodic instead of reset.
    lengths = episodes.length[episodes.ended]
    if dataflow.selects_reset() or lengths.min() < lengths.max():
        return True
    if dataflow.reads_limit("done") is False:
        return episodes.restores_state(include_random=True)
    if lengths.max() < _PROBE_LIMIT - 1 and not episodes.restores_state(include_random=False):
        raise ConfigError(
            "step restores only a part of the state when it returns done, so it may or may not "
            "reset; return gymnax 1.x's six values from step, with info['final_observation']"
        )
    return True
