"""The types of the preset tables."""

from typing import NamedTuple

from purejaxrl.agents import Agent
from purejaxrl.type_aliases import Setting


class TunedAgent(NamedTuple):
    """An agent with tuned hyperparameters, and its training budget in environment steps."""

    agent: Agent
    env_steps: int


type PresetTable = dict[str, TunedAgent]  # by environment name
type AgentSettings = dict[str, Setting]  # keyword arguments that several presets have in common
