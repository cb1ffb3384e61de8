"""The flags for the fields of an agent and the settings of an environment."""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn

from purejaxrl.agents import Agent
from purejaxrl.agents.components.policy_losses import POLICY_LOSSES
from purejaxrl.cli.flags import Flag, build_field_flags
from purejaxrl.envs import Env
from purejaxrl.envs.constructors import get_constructor_arguments
from purejaxrl.envs.wrappers.config import WrapperConfig, unwrap_env
from purejaxrl.errors import resolve_name
from purejaxrl.experiments.overrides import get_module_fields
from purejaxrl.experiments.storage.config_deserialization import OPTIMIZERS
from purejaxrl.games import Game
from purejaxrl.networks import CNN, GRU, LSTM, MLP, Recurrent, ResMLP, ResNet
from purejaxrl.type_aliases import Setting

_TORSOS = {"mlp": MLP(), "cnn": CNN(), "resmlp": ResMLP(), "resnet": ResNet()}
# For each field whose value is an object, the objects by their command-line names.
_OBJECT_CHOICES: dict[str, Mapping[str, object]] = {
    "torso": _TORSOS,
    "critic_torso": _TORSOS,
    "memory": {"lstm": LSTM(), "gru": GRU()},
    "optimizer": OPTIMIZERS,
}


def build_agent_flags(agent: Agent) -> dict[str, Flag]:
    """Returns a flag for each field of `agent`, of its torsos and of its recurrent layer."""
    values = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    flags = build_field_flags(type(agent), values)
    for name, choices in (_OBJECT_CHOICES | {"policy_loss": POLICY_LOSSES}).items():
        if name not in flags:
            continue
        default = _find_choice_name(values[name], choices)
        flags[name] = flags[name]._replace(default=default, metavar="|".join(choices))
        if choices is _TORSOS:
            # The agent's torso is last, so that a field of several torsos shows its value.
            for torso in (ResNet(), ResMLP(), CNN(), values[name] or MLP()):
                flags |= build_field_flags(type(torso), get_module_fields(torso), f"{name}.")
    if "memory" in flags:
        recurrent_fields = get_module_fields(values["memory"] or LSTM())
        flags |= build_field_flags(Recurrent, recurrent_fields, "memory.")
    return flags


def build_env_flags(env: Env | Game) -> dict[str, Flag]:
    """Returns a flag for each wrapper, constructor argument and parameter of `env`."""
    if isinstance(env, Game):
        return build_field_flags(type(env), vars(env), "env.")
    base_env, wrapper_settings = unwrap_env(env)
    params = base_env.params
    param_values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    constructor_arguments = get_constructor_arguments(base_env.name)
    return {
        **build_field_flags(WrapperConfig, vars(WrapperConfig(**wrapper_settings)), "env."),
        **build_field_flags(type(base_env.simulator), constructor_arguments, "env."),
        **build_field_flags(type(params), param_values, "env."),
        "env.truncation_is_terminal": Flag(
            base_env.truncation_is_terminal, "Treat the time limit as termination."
        ),
        "env.log_info": Flag(None, "The entries of the step's info to log.", metavar="NAME ..."),
    }


def resolve_settings(agent: Agent, settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Returns `settings` with an object for each name of a torso, recurrent layer or optimizer."""
    return {name: _resolve_setting(agent, name, value) for name, value in settings.items()}


def resolve_sweep(agent: Agent, sweep: Mapping[str, Setting]) -> dict[str, list[Setting]]:
    """Returns `sweep` with a list of values for each setting, and objects for their names."""
    return {
        name: [
            _resolve_setting(agent, name, value)
            for value in (values if isinstance(values, tuple | list) else [values])
        ]
        for name, values in sweep.items()
    }


def _find_choice_name(value: object, choices: Mapping[str, object]) -> str | None:
    """Returns the name of `value` in `choices`. A flax module matches any module of its class."""
    value = getattr(value, "func", value)  # A `functools.partial` matches its function.
    target = type(value) if isinstance(value, nn.Module) else value
    matches = (name for name, choice in choices.items() if target in (choice, type(choice)))
    return next(matches, None)


def _resolve_setting(agent: Agent, name: str, value: Setting) -> Setting:
    if name not in _OBJECT_CHOICES or value is None:
        return value
    choices = _OBJECT_CHOICES[name]
    choice = choices[resolve_name(name, value, choices)]
    # Naming the class of the agent's current or default module keeps that module's settings.
    for owner in (agent, type(agent)):
        module = getattr(owner, name, None)
        if isinstance(module, nn.Module) and type(module) is type(choice):
            return module
    return choice
