"""The algorithms, one in each file. `components` has the logic that they share."""

from purejaxrl.agents.a2c import A2C
from purejaxrl.agents.a3c import A3C
from purejaxrl.agents.alphazero import AlphaZero
from purejaxrl.agents.base import Agent, AgentState
from purejaxrl.agents.c51 import C51
from purejaxrl.agents.dqn import DQN
from purejaxrl.agents.ppo import PPO
from purejaxrl.agents.pqn import PQN
from purejaxrl.agents.q_learning import QLearning
from purejaxrl.agents.reinforce import Reinforce
from purejaxrl.agents.sac import SAC
from purejaxrl.agents.td3 import DDPG, TD3

# By the names that presets and the command line use.
AGENTS: dict[str, type[Agent]] = {
    agent_type.__name__.lower(): agent_type
    for agent_type in (
        PPO,
        A3C,
        A2C,
        Reinforce,
        DQN,
        C51,
        PQN,
        QLearning,
        DDPG,
        TD3,
        SAC,
        AlphaZero,
    )
}

__all__ = [
    "A2C",
    "A3C",
    "AGENTS",
    "C51",
    "DDPG",
    "DQN",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "Agent",
    "AgentState",
    "AlphaZero",
    "QLearning",
    "Reinforce",
]
