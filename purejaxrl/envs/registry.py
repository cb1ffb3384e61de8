"""`make`: creates an `Env` from a name or from another library's environment."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from purejaxrl.envs.adapters.derived_params import derive_fields, find_derived_fields
from purejaxrl.envs.adapters.episode_info import find_episode_info
from purejaxrl.envs.adapters.gymnax import GymnaxEnv
from purejaxrl.envs.adapters.gymnax_legacy.detection import Adaptation, adapt_legacy_code
from purejaxrl.envs.adapters.gymnax_legacy.time_limit import (
    DEFAULT_LIMIT,
    add_limit_field,
    has_chosen_limit,
    is_limit_inherited,
)
from purejaxrl.envs.adapters.interface_check import require_gymnax_interface
from purejaxrl.envs.adapters.parameters import (
    get_non_default_params,
    get_time_limit,
    override_params,
)
from purejaxrl.envs.adapters.simulator import ConstructorOptions, Simulator, replace_limit
from purejaxrl.envs.adapters.space_inference import (
    infer_action_space,
    infer_observation_space,
    trace_first_step,
    trace_stable_shapes,
    validate_step,
)
from purejaxrl.envs.adapters.suites import get_suite_factories
from purejaxrl.envs.constructors import (
    construct_simulator,
    get_constructor_arguments,
    list_env_names,
)
from purejaxrl.envs.wrappers.config import unwrap_env, wrap_env
from purejaxrl.errors import ConfigError, make_unknown_name_error, resolve_name
from purejaxrl.games import is_game, list_game_names, make_game
from purejaxrl.type_aliases import EnvParams, PyTree, Setting, Untyped
from purejaxrl.validation import validate_bool

# The time limit is part of these tasks, although gymnax reports it as a truncation.
_FINITE_HORIZON_ENVS = {
    "DiscountingChain-bsuite",
    "BernoulliBandit-misc",
    "GaussianBandit-misc",
    "MetaMaze-misc",
    "PointRobot-misc",
}


def make(
    env: Setting,
    params: EnvParams = None,
    *,
    truncation_is_terminal: bool | None = None,
    log_info: Sequence[str] | None = None,
    **settings: Setting,
) -> Untyped:  # A name determines the type, and `Env | Game` would make every caller narrow it.
    """Creates an environment or a two-player game. It works under `jit` and `vmap`.

    Args:
        env: A case-insensitive name, such as "CartPole-v1" or "brax/hopper"; a gymnax environment,
            with or without wrappers; an unwrapped Brax or Playground environment; or an earlier
            result of `make`, to change its settings. A game accepts only its fields as settings.
        params: The environment's parameters. Its defaults are used if this is None.
        truncation_is_terminal: Whether to report the time limit as a termination, so that agents
            do not bootstrap there. The default is True only for gymnax's finite-horizon tasks.
        log_info: The scalar entries of the step's `info` whose means to log, as `info/<name>`.
            An entry that is defined only at the end of an episode is averaged over episodes.
            The default is the environment's `default_log_info`, if it has that attribute.
        **settings: Fields of `params` to replace, such as `gravity=12.0`. With a name, also
            arguments of the environment's constructor, such as DeepSea's `size`. Also the wrapper
            settings of `WrapperConfig`, which apply in this order: `sticky_actions`,
            `action_repeat`, `pixel_scale`, `frame_difference`, and `frame_stack` with
            `frame_spacing`. An environment's setting has priority over a wrapper's of that name.

    Returns:
        A `Game` if `env` is a two-player game or the name of one, and otherwise an `Env`.

    Raises:
        ConfigError: If a name or setting is invalid, or if tracing the environment shows that it
            violates the gymnax contract.
    """
    if is_game(env):
        env_arguments = {
            "params": params,
            "truncation_is_terminal": truncation_is_terminal,
            "log_info": log_info,
        }
        specified = {name: value for name, value in env_arguments.items() if value is not None}
        return make_game(env, **specified, **settings)
    if truncation_is_terminal is not None:
        truncation_is_terminal = validate_bool("truncation_is_terminal", truncation_is_terminal)
    env, wrapper_settings = unwrap_env(env)
    if hasattr(env, "action_size") and hasattr(env, "unwrapped"):
        env = _adapt_mujoco_task(env, settings.pop("use_privileged_state", False))

    previous = env if isinstance(env, GymnaxEnv) else None
    if previous is not None:
        name, simulator, options = previous.name, previous.simulator, previous.options
        if truncation_is_terminal is None:
            truncation_is_terminal = previous.truncation_is_terminal
        log_info = previous.log_info if log_info is None else log_info
    elif isinstance(env, str):
        valid_names = get_suite_factories(env) or [*list_env_names(), *list_game_names()]
        name = resolve_name("environment", env, valid_names)
        simulator, options, settings = construct_simulator(name, settings)
    else:
        require_gymnax_interface(env)
        name, simulator, options = getattr(env, "name", type(env).__name__), env, None
    if previous is None:
        wrapper_settings = dict(getattr(simulator, "default_wrappers", {}))

    reuses_params = previous is not None and params is None
    if params is None:
        params = getattr(simulator, "default_params", None) if previous is None else previous.params
    params, is_placeholder = _prepare_time_limit(params, previous, reuses_params)
    is_limit_undeclared = is_placeholder and "max_steps_in_episode" not in settings
    derived_fields = {
        field: is_unset
        for field, is_unset in find_derived_fields(name, simulator, params, reuses_params).items()
        if field not in settings
    }
    can_reconstruct = previous is not None and options is not None
    if can_reconstruct and settings.keys() & get_constructor_arguments(name):
        settings = dict(options or ()) | get_non_default_params(simulator, params) | settings
        simulator, options, settings = construct_simulator(name, settings)
        params = add_limit_field(simulator.default_params)
    params, wrapper_overrides = override_params(params, settings)
    params = derive_fields(name, simulator, params, derived_fields)
    if hasattr(simulator, "check_params"):
        simulator.check_params(params)

    if truncation_is_terminal is None:
        truncation_is_terminal = name in _FINITE_HORIZON_ENVS
    adaptation = adapt_legacy_code(simulator, params, is_limit_undeclared)
    unwrapped = _build_env(adaptation, name, options, truncation_is_terminal, log_info)
    return wrap_env(unwrapped, wrapper_settings, wrapper_overrides)


def _adapt_mujoco_task(task: Untyped, use_privileged_state: bool) -> Simulator:
    from purejaxrl.envs.adapters.mujoco import MujocoAdapter  # deferred: it imports gymnax

    return MujocoAdapter.from_task(task, use_privileged_state)


def _prepare_time_limit(
    params: EnvParams, previous: GymnaxEnv | None, reuses_params: bool
) -> tuple[EnvParams, bool]:
    """Returns `params` with a `max_steps_in_episode`, and whether that is only a placeholder."""
    has_limit = getattr(params, "max_steps_in_episode", None) is not None
    params = add_limit_field(params)
    if previous is not None and has_chosen_limit(params, previous):
        # The placeholder is restored so that the limit is chosen again for the new settings.
        return replace_limit(params, 1 if previous.time_limit == 1 else DEFAULT_LIMIT), True
    return params, not has_limit or (not reuses_params and is_limit_inherited(params))


def _build_env(
    adaptation: Adaptation,
    name: str,
    options: ConstructorOptions | None,
    truncation_is_terminal: bool,
    log_info: Sequence[str] | None,
) -> GymnaxEnv:
    """Traces the adapted environment, to validate it and to infer its shapes and dtypes."""
    simulator, adapted, params, is_limit_chosen = adaptation
    action_space = infer_action_space(adapted, params)
    info = validate_step(trace_first_step(adapted, params, action_space), action_space)
    observation, state = trace_stable_shapes(adapted, params, action_space)
    log_info = getattr(simulator, "default_log_info", ()) if log_info is None else log_info
    log_info = _validate_log_info(log_info, info)
    return GymnaxEnv(
        params=params,
        action_space=action_space,
        simulator=simulator,
        adapted=adapted,
        name=name,
        options=options,
        observation_space=infer_observation_space(simulator, params, observation),
        state_dtypes=tuple(leaf.dtype for leaf in jax.tree.leaves(state)),
        time_limit=get_time_limit(params),
        is_limit_chosen=is_limit_chosen,
        truncation_is_terminal=truncation_is_terminal,
        log_info=log_info,
        episode_info=find_episode_info(adapted, state, action_space.zero(), params, log_info),
    )


def _validate_log_info(log_info: Setting, info_shapes: Mapping[str, PyTree]) -> tuple[str, ...]:
    """Returns `log_info` as a tuple of names, each of which is a scalar in `info_shapes`."""
    if log_info is None:
        return ()
    is_single_name = isinstance(log_info, str) or not np.iterable(log_info)
    names = (log_info,) if is_single_name else tuple(log_info)
    for name in names:
        if not isinstance(name, str) or name not in info_shapes:
            raise make_unknown_name_error("log_info entry", name, info_shapes)
        if getattr(info_shapes[name], "size", None) != 1:
            raise ConfigError(f"log_info entry {name!r} must be a scalar")
    return names
