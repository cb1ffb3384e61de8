"""Tuned hyperparameters for pairs of an agent and an environment.

Tuning uses seeds from 100 up, and `benchmarks/scores.py` evaluates on different seeds.
"""

from typing import NamedTuple

from purejaxrl.agents import AGENTS, Agent
from purejaxrl.envs import Env, make
from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.presets import alphazero, continuous, minatar, policy_gradients, ppo, value_based
from purejaxrl.presets.base import PresetTable

# Both tables are indexed by agent name, and then by environment name.
PRESETS: dict[str, PresetTable] = {
    "ppo": ppo.PPO_PRESETS | minatar.PPO_PRESETS,
    "a3c": policy_gradients.A3C_PRESETS,
    "a2c": policy_gradients.A2C_PRESETS,
    "reinforce": policy_gradients.REINFORCE_PRESETS,
    "dqn": value_based.DQN_PRESETS | minatar.DQN_PRESETS,
    "c51": value_based.C51_PRESETS | minatar.C51_PRESETS,
    "pqn": value_based.PQN_PRESETS | minatar.PQN_PRESETS,
    "qlearning": value_based.Q_LEARNING_PRESETS,
    "ddpg": continuous.DDPG_PRESETS,
    "td3": continuous.TD3_PRESETS,
    "sac": continuous.SAC_PRESETS,
    "alphazero": alphazero.CPU_PRESETS,
}
ACCELERATOR_PRESETS: dict[str, PresetTable] = {"alphazero": alphazero.ACCELERATOR_PRESETS}


class Preset(NamedTuple):
    """The first three arguments of `prl.run`, as in `prl.run(*preset)`.

    Attributes:
        agent: The agent with tuned hyperparameters.
        env: The environment or game.
        env_steps: The training budget in environment steps.
    """

    agent: Agent
    env: Env
    env_steps: int


def preset(agent: str, env: str, *, accelerator: bool = False) -> Preset:
    """Looks up the tuned hyperparameters of an agent for an environment.

    Args:
        agent: The agent's name in any letter case, such as `"ppo"`.
        env: The name of the environment or game in any letter case, such as `"CartPole-v1"`.
        accelerator: Whether to return the larger preset for a GPU or TPU. The default presets are
            sized for a small CPU.

    Returns:
        The agent, the environment and the training budget.

    Raises:
        ConfigError: If a name is unknown, or the pair has no preset.
    """
    agent_name, environment = resolve_name("agent", agent, AGENTS), make(env)
    table = (ACCELERATOR_PRESETS if accelerator else PRESETS).get(agent_name, {})
    if environment.name not in table:
        hint = f"only for {', '.join(table)}" if table else "or for any other environment"
        kind = "accelerator preset" if accelerator else "preset"
        raise ConfigError(f"{agent_name} has no {kind} for {environment.name}, {hint}")
    tuned_agent, env_steps = table[environment.name]
    return Preset(tuned_agent, environment, env_steps)
