"""Rejection of settings that were changed from their defaults but cannot affect a result."""

import dataclasses
import inspect
import weakref
from collections.abc import Collection, Sequence

import jax
import numpy as np

from purejaxrl._jax.liveness import find_live_inputs
from purejaxrl._jax.tracing import are_concrete, is_vmapped
from purejaxrl.agents import Agent
from purejaxrl.envs import Env, make
from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.wrappers.config import unwrap_env
from purejaxrl.errors import ConfigError
from purejaxrl.presets import ACCELERATOR_PRESETS, PRESETS
from purejaxrl.type_aliases import EnvParams, PyTree

# Whether each setting affects an output. An environment's settings have the prefix `env.`.
type _Usage = dict[str, bool]

_usage_by_jaxpr = weakref.WeakKeyDictionary[object, _Usage]()


@dataclasses.dataclass
class Variant:
    """Configurations that differ only in traced values, and so share their programs.

    Attributes:
        pairs: Each configuration's agent and environment.
        traced_usage: The result of `find_traced_usage` for those programs.
    """

    pairs: Sequence[tuple[Agent, Env]]
    traced_usage: _Usage


def require_used_settings(variants: Sequence[Variant], swept_names: Collection[str] = ()) -> None:
    """Raises `ConfigError` for a swept or changed setting that none of the variants reads."""
    usages = [_find_usage(variant) for variant in variants]
    used_names = {name for usage in usages for name, is_used in usage.items() if is_used}
    for variant, usage in zip(variants, usages, strict=True):
        for name in (name for name in usage if name not in used_names):
            changed_pairs = (
                pair for pair in variant.pairs if name in swept_names or _is_changed(name, *pair)
            )
            changed_pair = next(changed_pairs, None)
            if changed_pair and not any(_is_read_by_make(name, env) for _, env in variant.pairs):
                raise make_unused_error(name, *changed_pair)


def make_unused_error(name: str, agent: Agent, env: Env) -> ConfigError:
    """Returns the error for the setting `name`, which has no effect."""
    reader = env.name if name.startswith("env.") else f"{type(agent).__name__} on {env.name}"
    return ConfigError(
        f"{name} has no effect: with the other settings as they are, {reader} never reads it. "
        "Leave it at its default, or set allow_unused"
    )


def _find_usage(variant: Variant) -> _Usage:
    """Returns whether each traced or inapplicable setting affects an output of `variant`."""
    usage = dict(variant.traced_usage)
    first_agent, first_env = variant.pairs[0]
    # These methods run on the host, so no trace shows the fields that they read.
    for method in (type(first_agent).review, type(first_agent).check_budget):
        usage |= {name: True for name in inspect.unwrap(method).__code__.co_names if name in usage}
    for name in first_agent.list_inapplicable_fields(first_env):
        usage[name] = any(
            name not in agent.list_inapplicable_fields(env) for agent, env in variant.pairs
        )
    if not any(is_used for name, is_used in usage.items() if name.startswith("env.")):
        # The agent never steps its environment, so only evaluation reads the parameters.
        return {name: is_used for name, is_used in usage.items() if not name.startswith("env.")}
    usage.pop("env.max_steps_in_episode", None)  # evaluation reads it
    return usage


def find_traced_usage(programs: Sequence[jax.stages.Traced]) -> _Usage:
    """Returns whether each traced setting affects an output of any of `programs`.

    The first two arguments of each program are an agent and its environment.
    """
    usage: _Usage = {}
    for program in programs:
        if program.jaxpr not in _usage_by_jaxpr:
            _usage_by_jaxpr[program.jaxpr] = _find_program_usage(program)
        for name, is_used in _usage_by_jaxpr[program.jaxpr].items():
            usage[name] = usage.get(name, False) or is_used
    return usage


def _find_program_usage(program: jax.stages.Traced) -> _Usage:
    """Returns whether each traced setting affects an output of `program`."""
    usage: _Usage = {}
    positional_arguments, _ = program.args_info
    paths = [path for path, _ in jax.tree.leaves_with_path(positional_arguments)]
    jaxpr = program.jaxpr.jaxpr
    # Any tracers that the program closes over come before its arguments.
    live_inputs = find_live_inputs(jaxpr)[len(jaxpr.invars) - len(paths) :]
    for (argument, *keys), is_live in zip(paths, live_inputs, strict=True):
        field_names = [getattr(key, "name", "") for key in keys]
        if argument.idx == 0:
            name = field_names[0]
        elif argument.idx == 1 and "params" in field_names[:-1]:
            name = f"env.{field_names[field_names.index('params') + 1]}"
        else:
            continue
        usage[name] = usage.get(name, False) or is_live
    return usage


def _is_changed(name: str, agent: Agent, env: Env) -> bool:
    """Returns whether the setting `name` has neither its default value nor a preset's."""
    prefix, _, field_name = name.rpartition(".")
    if prefix:
        settings, baselines = _get_params(env), [_get_default_params(env)]
    else:
        settings, baselines = agent, [type(agent), *_list_preset_agents(agent, env)]
    if not hasattr(baselines[0], field_name):  # the setting has no default
        return False
    value = getattr(settings, field_name)
    if not are_concrete(value):
        # A minority of batched leaves is a sweep by `vmap`. A majority is a stack of agents or
        # environments, in which even the unchanged settings are batched.
        is_batched = list(map(is_vmapped, jax.tree.leaves(settings)))
        return is_vmapped(value) and 2 * sum(is_batched) < len(is_batched)
    defaults = [
        getattr(baseline, field_name) for baseline in baselines if hasattr(baseline, field_name)
    ]
    return are_concrete(defaults) and not any(_are_equal(value, default) for default in defaults)


def _list_preset_agents(agent: Agent, env: Env) -> list[Agent]:
    """Returns the preset agents for `env` whose class `agent` is an instance of."""
    tables = (*PRESETS.values(), *ACCELERATOR_PRESETS.values())
    preset_agents = (table[env.name][0] for table in tables if env.name in table)
    return [preset for preset in preset_agents if isinstance(agent, type(preset))]


def _are_equal(left: PyTree, right: PyTree) -> bool:
    """Returns whether two pytrees are equal after rounding to float32, as tracing does."""
    leaves, structures = zip(*map(jax.tree.flatten, (left, right)), strict=True)
    left_arrays, right_arrays = (map(_round_to_float32, tree_leaves) for tree_leaves in leaves)
    return structures[0] == structures[1] and all(map(np.array_equal, left_arrays, right_arrays))


def _round_to_float32(leaf: object) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _get_params(env: Env) -> EnvParams:
    unwrapped_env, _ = unwrap_env(env)
    return unwrapped_env.params


def _get_default_params(env: Env) -> EnvParams | None:
    """Returns the default parameters of `env`, or None unless they are of its parameters' class."""
    unwrapped_env, _ = unwrap_env(env)
    if not isinstance(unwrapped_env, GymnaxEnv):
        return None
    defaults = getattr(unwrapped_env.simulator, "default_params", None)
    return defaults if type(defaults) is type(unwrapped_env.params) else None


def _is_read_by_make(name: str, env: Env) -> bool:
    """Returns whether the setting `name` determines a space or another parameter of `env`.

    `make` computes those, so no traced program shows the dependency.
    """
    prefix, _, field_name = name.partition(".")
    if prefix != "env":
        return False
    try:
        default_setting = {field_name: getattr(_get_default_params(env), field_name)}
        default_env = make(env, **default_setting)
    except (ConfigError, AttributeError):  # the default is unknown, or conflicts with other values
        return True

    def get_derived_values(env: Env) -> PyTree:
        params = dataclasses.replace(_get_params(env), **default_setting)
        return env.observation_space, env.action_space, params

    actual, expected = get_derived_values(env), get_derived_values(default_env)
    return not (are_concrete(actual, expected) and _are_equal(actual, expected))
