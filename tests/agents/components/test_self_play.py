import jax
import numpy as np
from helpers import boards
from helpers.agent_methods import init_state
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.agents.components.self_play import SelfPlayState, collect_self_play

GAME_COUNT = 2000


def test_self_play_samples_opening_moves_and_is_greedy_afterwards():
    game = boards.Sticks(opponent="random")
    agent = prl.AlphaZero(
        num_envs=2, simulations=8, search="puct", noise_fraction=0.0, torso=prl.MLP((32,), "relu")
    )
    policy = agent.policy(game, init_state(agent, game))
    root, games = policy.search(game.start()), SelfPlayState.create(game, GAME_COUNT)
    for sampled_plies, random_fraction, expected in [
        (1, 0.0, root.probabilities),
        (1, 1.0, 1 / 3),
        (0, 1.0, np.eye(3)[root.action]),
    ]:
        next_games, _, _ = collect_self_play(
            games, policy, jax.random.key(0), 1, sampled_plies, random_fraction
        )
        actions = 8 - np.asarray(next_games.states["left"])
        assert_allclose(np.bincount(actions, minlength=3) / GAME_COUNT, expected, atol=0.04)
