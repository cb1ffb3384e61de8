"""Torsos, and the networks that agents build on them."""

from purejaxrl.networks.actor_critic import ActorCritic, ActorCriticOutputs
from purejaxrl.networks.continuous import Actor, ActorAndCritic, ActorOutputs, Critic, CriticOutputs
from purejaxrl.networks.distributions import make_action_distribution
from purejaxrl.networks.initialization import init_params
from purejaxrl.networks.policy_value import PolicyValue, PolicyValueOutputs
from purejaxrl.networks.q_network import QNetwork, QOutputs
from purejaxrl.networks.recurrent import GRU, LSTM, Recurrent
from purejaxrl.networks.residual import ResMLP, ResNet
from purejaxrl.networks.torsos import CNN, MLP

__all__ = [
    "CNN",
    "GRU",
    "LSTM",
    "MLP",
    "Actor",
    "ActorAndCritic",
    "ActorCritic",
    "ActorCriticOutputs",
    "ActorOutputs",
    "Critic",
    "CriticOutputs",
    "PolicyValue",
    "PolicyValueOutputs",
    "QNetwork",
    "QOutputs",
    "Recurrent",
    "ResMLP",
    "ResNet",
    "init_params",
    "make_action_distribution",
]
