import jax
import jax.numpy as jnp
import pytest
from gymnax.environments import spaces
from helpers import probes
from helpers.probes import assert_config_error

import purejaxrl as prl

KEY = jax.random.key(0)


class PartlyUnboundedProbe(probes.BoxProbe):
    def action_space(self, params):
        return spaces.Box(jnp.array([0.0, -1.0]), jnp.array([4.0, jnp.inf]), (2,))


@pytest.mark.parametrize("agent_type", [prl.DDPG, prl.TD3, prl.SAC])
def test_agent_rejects_unbounded_and_discrete_actions(agent_type):
    unbounded_env = prl.make(PartlyUnboundedProbe())
    with assert_config_error(rf"{agent_type.__name__} needs a bounded .* \[1\]"):
        prl.train(agent_type(), unbounded_env, KEY, 5000)
    with assert_config_error(r"needs a Box action_space.*Discrete\(2\)"):
        prl.train(agent_type(), probes.DISCRETE_CHOICE, KEY, 5000)
