"""The truncation interval of an environment, which sets the size of the truncation buffer."""

from purejaxrl.envs import Env
from purejaxrl.envs.adapters.auto_reset import AutoResetAdapter
from purejaxrl.envs.adapters.gymnax_legacy.five_value import FiveValueEnv
from purejaxrl.envs.adapters.wrapper_chain import list_layers

_KNOWN_PACKAGES = ("gymnax", "purejaxrl", None)


def get_truncation_interval(env: Env) -> int:
    """Returns the minimum number of steps between two truncations of `env`, or 1 if unknown."""
    if env.truncation_is_terminal or _truncates_only_at_time_limit(env):
        return env.time_limit or 1
    return 1


def _truncates_only_at_time_limit(env: Env) -> bool:
    """Returns whether the `truncated` flag is known to come from the time limit alone."""
    layers = list(list_layers(getattr(env, "adapted", None)))
    if any(_get_method_package(layer, "is_truncated") not in _KNOWN_PACKAGES for layer in layers):
        return False
    for layer in layers:
        if _get_method_package(layer, "step") != "gymnax":
            # These two classes derive `truncated` from a step counter.
            return isinstance(layer, FiveValueEnv | AutoResetAdapter)
    return bool(layers)


def _get_method_package(layer: object, method_name: str) -> str | None:
    """Returns the top-level package that defines a method, or None if there is no such method."""
    if (method := getattr(layer, method_name, None)) is None:
        return None
    return str(getattr(method, "__module__", "")).partition(".")[0]
