"""Rejects the objects that `make` cannot adapt, with a hint for each kind."""

from purejaxrl.errors import ConfigError

_REQUIRED_METHODS = "reset", "step", "action_space"
_PORTING_HINT = "it steps in Python, so write it in JAX as a subclass of gymnax's Environment"
_DEFAULT_HINT = "call it from the reset_env and step_env of a subclass of gymnax's Environment"
_HINTS_BY_PACKAGE = {
    "dm_env": _PORTING_HINT,
    "gym": _PORTING_HINT,
    "gymnasium": f"{_PORTING_HINT}; purejaxrl list shows those already ported",
    "navix": "pass navix.environments.wrappers.ToGymnax(env)",
    "pgx": "name a two-player game, as in prl.make('pgx/connect_four')",
}


def require_gymnax_interface(env: object) -> None:
    """Raises `ConfigError` unless `env` is an instance that has gymnax's methods."""
    missing_methods = [name for name in _REQUIRED_METHODS if not callable(getattr(env, name, None))]
    if isinstance(env, type):
        hint = f"call {env.__name__}() to create one"
    elif isinstance(env, tuple) and len(env) == 2:
        hint = "for the pair that gymnax.make returns, call prl.make(*pair)"
    elif missing_methods:
        packages = (base.__module__.partition(".")[0] for base in type(env).__mro__)
        package_hint = next(filter(None, map(_HINTS_BY_PACKAGE.get, packages)), _DEFAULT_HINT)
        hint = f"it lacks the method {missing_methods[0]}; {package_hint}"
    else:
        return
    type_name = env.__name__ if isinstance(env, type) else type(env).__name__
    raise ConfigError(
        f"env must be a name or an instance of a gymnax environment, got {type_name}: {hint}"
    )
