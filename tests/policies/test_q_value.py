import jax
import numpy as np
import pytest
from helpers.agent_methods import init_state
from numpy.testing import assert_allclose
from scipy import special

import purejaxrl as prl

CLIFF = prl.make("CliffWalking-v0")
Q_VALUES, LEGAL_ACTIONS = np.float32([1, 3, 1, 0]), np.array([True, False, True, True])


def make_policy(agent, progress):
    """Returns the policy at a fraction of the budget, with `Q_VALUES` for every observation."""
    state = init_state(prl.QLearning(), CLIFF).replace(
        iteration=np.int32(100 * progress), horizon=np.int32(100), table=np.tile(Q_VALUES, (48, 1))
    )
    return agent.validate(CLIFF).policy(CLIFF, state)


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        (prl.QLearning(epsilon_end=0.3), [0.45, 0, 0.45, 0.1]),
        (
            prl.QLearning(exploration="softmax", temperature_end=0.5),
            special.softmax([2, -np.inf, 2, 0]),
        ),
    ],
    ids=["epsilon", "softmax"],
)
def test_act_with_key_samples_legal_actions_and_breaks_ties_uniformly(agent, expected):
    policy, keys = make_policy(agent, progress=1), jax.random.split(jax.random.key(0), 20_000)
    actions, _ = jax.vmap(lambda key: policy.act(0, key=key, legal_actions=LEGAL_ACTIONS))(keys)
    assert_allclose(np.bincount(actions) / len(keys), expected, atol=0.01)
    assert_allclose(policy.distribution(0, legal_actions=LEGAL_ACTIONS), expected, rtol=1e-6)


def test_act_without_key_is_greedy_over_legal_actions():
    policy = make_policy(prl.QLearning(), progress=0)
    assert (policy.act(0)[0], policy.value(0)) == (1, 3)
    assert policy.act(0, legal_actions=LEGAL_ACTIONS)[0] == 0
    assert policy.value(0, legal_actions=LEGAL_ACTIONS) == 1
    assert_allclose(policy.q_values(0, legal_actions=LEGAL_ACTIONS), [1, -np.inf, 1, 0])
