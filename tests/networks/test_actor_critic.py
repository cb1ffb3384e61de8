import jax
import numpy as np
from helpers.probes import assert_close

import purejaxrl as prl
from purejaxrl.envs import Discrete
from purejaxrl.networks import ActorCritic, init_params, make_action_distribution


def test_initial_policy_is_nearly_uniform_over_legal_actions():
    network = ActorCritic(prl.MLP((16,)), None, action_size=4, continuous=False)
    observations, mask = np.ones((2, 3), np.float32), np.array([[1, 1, 1, 1], [0, 1, 0, 1]], bool)

    @jax.jit
    def compute_initial_distribution(key):
        params = init_params(network, key, observations, None)
        outputs = network.apply({"params": params}, observations, mask)
        distribution = make_action_distribution(Discrete(4), outputs.action_outputs)
        return distribution.probs, distribution.entropy()

    probabilities, entropy = compute_initial_distribution(jax.random.key(0))
    assert_close(probabilities, mask / mask.sum(axis=1, keepdims=True), 0.01)
    assert_close(entropy, np.log([4, 2]), 1e-3)
    assert (np.asarray(probabilities)[~mask] == 0).all()
