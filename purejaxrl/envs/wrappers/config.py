"""The wrapper settings of `make`: their validation, and the order in which wrappers apply."""

import dataclasses
from collections.abc import Mapping

from purejaxrl.envs.base import Env
from purejaxrl.envs.wrappers.actions import ActionRepeat, StickyActions
from purejaxrl.envs.wrappers.base import Wrapper
from purejaxrl.envs.wrappers.observations import FrameDifference, FrameStack, PixelScale
from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Scalar, Setting, Untyped
from purejaxrl.validation import (
    PROBABILITY,
    Bounds,
    validate_bool,
    validate_float,
    validate_int,
    validate_traceable_float,
)


@dataclasses.dataclass(frozen=True)
class WrapperConfig:
    """The wrapper settings, innermost first. A default value disables its wrapper.

    Attributes:
        sticky_actions: The probability that the environment repeats its previous action.
        action_repeat: The number of environment steps per agent step. Their rewards are summed.
        pixel_scale: The divisor of a network's input images, such as 255.
        frame_difference: Whether to subtract the previous frame from each frame.
        frame_stack: The number of frames in one observation.
        frame_spacing: The number of agent steps between stacked frames.
    """

    sticky_actions: Scalar | None = None
    action_repeat: int = 1
    pixel_scale: float | None = None
    frame_difference: bool = False
    frame_stack: int = 1
    frame_spacing: int = 1


WRAPPER_SETTINGS = tuple(field.name for field in dataclasses.fields(WrapperConfig))
_MAX_COUNT = 10_000  # for action_repeat, frame_stack and frame_spacing


def wrap_env(env: Env, settings: Mapping[str, Setting], overrides: Mapping[str, Setting]) -> Env:
    """Returns `env` in the wrappers that `settings`, updated with `overrides`, specify."""
    config = WrapperConfig(**{**settings, **overrides})
    leaves = env.observation_space.leaves
    # A probability of 0 keeps the wrapper, so that a sweep that includes 0 compiles once.
    if config.sticky_actions is not None:
        probability = validate_traceable_float("sticky_actions", config.sticky_actions, PROBABILITY)
        env = StickyActions(env, probability)
    repeat_count = validate_int("action_repeat", config.action_repeat, maximum=_MAX_COUNT)
    if repeat_count > 1:
        env = ActionRepeat(env, repeat_count)
    if config.pixel_scale is not None:
        scale = validate_float("pixel_scale", config.pixel_scale, Bounds(minimum=1))
        if not any(leaf.is_image for leaf in leaves):
            raise _make_observation_error("pixel_scale", "an [H, W] or [H, W, C] image", env)
        env = PixelScale(env, scale)
    if validate_bool("frame_difference", config.frame_difference):
        if all(leaf.categories for leaf in leaves):
            raise _make_observation_error("frame_difference", "a Box", env)
        env = FrameDifference(env, True)
    spacing = validate_int("frame_spacing", config.frame_spacing, maximum=_MAX_COUNT)
    frame_count = validate_int("frame_stack", config.frame_stack, maximum=_MAX_COUNT)
    if frame_count > 1:
        env = FrameStack(env, frame_count, spacing)
    elif spacing > 1 and "frame_spacing" in overrides:
        raise ConfigError(f"frame_spacing={spacing} needs a frame_stack of at least 2")
    return env


def unwrap_env(env: object) -> tuple[Untyped, dict[str, Setting]]:
    """Returns `env` without its wrappers, and the settings of `make` that restore them.

    Any value that is not a `Wrapper` is returned unchanged.
    """
    settings: dict[str, Setting] = {}
    while isinstance(env, Wrapper):
        settings = env.settings | settings
        env = env.env
    return env, settings


def _make_observation_error(setting_name: str, requirement: str, env: Env) -> ConfigError:
    return ConfigError(
        f"{setting_name} needs {requirement} in the observation, "
        f"but the observation space of {env.name} is {env.observation_space}"
    )
