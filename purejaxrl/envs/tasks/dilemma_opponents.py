"""The built-in opponents of the prisoner's dilemma.

Each returns its probability of defecting and its next memory. In the first round, its input is
mutual cooperation and a memory of 0. Run directories record the names of these functions.
"""

import jax.numpy as jnp

from purejaxrl.envs.tasks.opponents import Opponent, OpponentInput, OpponentOutput
from purejaxrl.type_aliases import EnvParams

COOPERATE, DEFECT = 0, 1
# The values of contrite tit-for-tat's memory.
_CONTENT, _PROVOKED, _CONTRITE = 0, 1, 2


def _always_cooperate(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return COOPERATE, 0


def _always_defect(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return DEFECT, 0


def _random(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return 0.5, 0


def _tit_for_tat(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return inputs.other, 0


def _generous_tit_for_tat(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return inputs.other * (1 - params.generosity), 0


def _grim_trigger(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    is_triggered = inputs.memory | inputs.other
    return is_triggered, is_triggered


def _pavlov(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    return inputs.own != inputs.other, 0


def _contrite_tit_for_tat(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    was_exploited, has_exploited = inputs.other > inputs.own, inputs.own > inputs.other
    status_if_content = jnp.where(
        was_exploited, _PROVOKED, jnp.where(has_exploited, _CONTRITE, _CONTENT)
    )
    is_resolved = jnp.where(inputs.memory == _PROVOKED, inputs.other, inputs.own) == COOPERATE
    status = jnp.where(
        inputs.memory == _CONTENT,
        status_if_content,
        jnp.where(is_resolved, _CONTENT, inputs.memory),
    )
    return status == _PROVOKED, status


def _net_nice(inputs: OpponentInput, params: EnvParams) -> OpponentOutput:
    net_defections = inputs.memory + inputs.other - inputs.own
    return net_defections > params.tolerance, net_defections


OPPONENTS: dict[str, Opponent] = {
    "always-cooperate": _always_cooperate,
    "always-defect": _always_defect,
    "random": _random,
    "tit-for-tat": _tit_for_tat,
    "generous-tit-for-tat": _generous_tit_for_tat,
    "grim-trigger": _grim_trigger,
    "pavlov": _pavlov,
    "contrite-tit-for-tat": _contrite_tit_for_tat,
    "net-nice": _net_nice,
}
