"""Overriding of agent and environment settings by dotted name."""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn

from purejaxrl.agents import Agent
from purejaxrl.envs import Env, make
from purejaxrl.errors import ConfigError, make_unknown_name_error
from purejaxrl.type_aliases import Setting


def apply_overrides(agent: Agent, env: Env, overrides: Mapping[str, Setting]) -> tuple[Agent, Env]:
    """Returns `agent` and `env` with overrides such as `gamma`, `torso.sizes` or `env.gravity`."""
    agent_fields: dict[str, Setting] = {}
    overrides_by_prefix: dict[str, dict[str, Setting]] = {}
    for name, value in overrides.items():
        prefix, separator, field_name = name.partition(".")
        if separator:
            overrides_by_prefix.setdefault(prefix, {})[field_name] = value
        else:
            agent_fields[name] = value
    if "env" in overrides_by_prefix:
        env = make(env, **overrides_by_prefix.pop("env"))
    for prefix, module_overrides in overrides_by_prefix.items():
        module = agent_fields.get(prefix, getattr(agent, prefix, None))
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"{prefix}.{next(iter(module_overrides))} cannot be set: {prefix} is {module}, "
                "not a flax module"
            )
        module_fields = get_module_fields(module)
        for name in module_overrides:
            if name not in module_fields:
                raise make_unknown_name_error(f"{prefix} field", name, module_fields)
        agent_fields[prefix] = module.clone(**module_overrides)
    return dataclasses.replace(agent, **agent_fields), env


def get_module_fields(module: nn.Module) -> dict[str, Setting]:
    """Returns the fields of a flax module, without the `parent` and `name` that flax adds."""
    names = (field.name for field in dataclasses.fields(module))
    return {name: getattr(module, name) for name in names if name not in ("parent", "name")}


def get_recorded_fields(module: nn.Module) -> dict[str, Setting]:
    """Returns the fields of a flax module that appear in sweep labels and saved settings.

    A field with `omit_default` metadata is excluded while it has its default value.
    """
    fields = module.__dataclass_fields__
    return {
        name: value
        for name, value in get_module_fields(module).items()
        if not (fields[name].metadata.get("omit_default") and value == fields[name].default)
    }
