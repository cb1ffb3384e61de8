import functools
import math

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest
from helpers import boards
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import purejaxrl as prl
from purejaxrl.search import PUCT, UCT, Gumbel, search
from purejaxrl.search.action_selection import build_halving_schedule

OTHELLO_6X6, STICKS = prl.make("othello", size=6), boards.Sticks()
SIMULATIONS = 40


@jax.jit
def apply_network(game, states, node_number=None):
    """Returns the logits and values of a linear network with fixed random weights."""
    observations = jax.vmap(game.observe)(states)
    inputs = observations.reshape(len(observations), -1).astype(jnp.float32)
    weights = np.random.default_rng(0).normal(size=(inputs.shape[1], game.num_actions + 1))
    outputs = inputs @ jnp.asarray(weights / 6, jnp.float32)
    return outputs[:, 1:], jnp.tanh(outputs[:, 0])


@functools.partial(jax.jit, static_argnames="simulations")
def run_search(game, states, rule, simulations, key=None):
    return search(game, states, functools.partial(apply_network, game), rule, simulations, key)


@functools.cache
def sample_positions(game):
    """Returns up to 24 non-terminal positions from all stages of random games."""
    positions = []
    for seed in range(12):
        if len(positions) < 24:
            positions += boards.play_random_game(game, seed)[-2::-3]
    return positions[:24]


def sample_states(game):
    return boards.stack_positions(sample_positions(game))


def get_action_masks(game):
    """Returns the `bool[B, A]` legal actions of `sample_positions(game)`."""
    actions = np.arange(game.num_actions)
    return np.array(
        [np.isin(actions, position.legal_actions) for position in sample_positions(game)]
    )


class ReferenceNode:
    """A node of the standard recursive Monte Carlo tree search, for a single game."""

    def __init__(self, position):
        states = boards.stack_positions([position])
        logits, value = jax.device_get(apply_network(position.game, states))
        weights = {action: math.exp(logits[0, action]) for action in position.legal_actions}
        self.position = position
        self.prior = {action: weight / sum(weights.values()) for action, weight in weights.items()}
        self.raw_value = float(value[0])
        self.visits = dict.fromkeys(weights, 0)
        self.value_sum = dict.fromkeys(weights, 0.0)
        self.children = {}

    def simulate(self, compute_score):
        """Runs one simulation, and returns its value for the player to move at this node."""
        action = max(self.prior, key=lambda action: compute_score(self, action))
        is_new_child = action not in self.children
        if is_new_child:
            self.children[action] = ReferenceNode(self.position.apply_move(action))
        child = self.children[action]
        if child.position.ended:
            value = np.sign(child.position.margin) * (1 - 2 * self.position.mover)
        else:
            value = child.raw_value if is_new_child else child.simulate(compute_score)
            value = value if child.position.mover == self.position.mover else -value
        self.visits[action] += 1
        self.value_sum[action] += value
        return value


def compute_puct_score(node, action):
    node_visits, visits = 1 + sum(node.visits.values()), node.visits[action]
    mean_value = (node.raw_value + sum(node.value_sum.values())) / node_visits
    q_value = node.value_sum[action] / visits if visits else mean_value
    return q_value + 1.5 * node.prior[action] * math.sqrt(node_visits) / (1 + visits)


def compute_uct_score(node, action):
    if not (visits := node.visits[action]):
        return 1e6 * (1 + node.prior[action])
    node_visits = 1 + sum(node.visits.values())
    return node.value_sum[action] / visits + math.sqrt(2 * math.log(node_visits) / visits)


@pytest.mark.parametrize(
    ("game", "rule", "compute_score"),
    [
        (OTHELLO_6X6, PUCT(), compute_puct_score),
        (STICKS, PUCT(), compute_puct_score),
        (STICKS, UCT(), compute_uct_score),
    ],
)
@pytest.mark.shipped
def test_search_matches_recursive_reference(game, rule, compute_score):
    result = jax.device_get(run_search(game, sample_states(game), rule, SIMULATIONS))
    for index, position in enumerate(sample_positions(game)):
        root = ReferenceNode(position)
        for _ in range(SIMULATIONS):
            root.simulate(compute_score)
        assert result.visits[index, position.legal_actions].tolist() == list(root.visits.values())
        value_sums = np.nan_to_num(result.q_values[index]) * result.visits[index]
        assert_allclose(
            value_sums[position.legal_actions], list(root.value_sum.values()), atol=1e-4
        )
        expected_value = sum(root.value_sum.values()) / SIMULATIONS
        assert result.value[index] == pytest.approx(expected_value, abs=1e-5)


def run_mctx_gumbel_search(game, states, **options):
    def evaluate(states):
        logits, value = apply_network(game, states)
        return jnp.where(jax.vmap(game.legal_actions)(states), logits, -1e9), value

    def expand_node(params, key, action, states):
        next_states = jax.vmap(game.step)(states, action)
        logits, value = evaluate(next_states)
        ended = jax.vmap(game.ended)(next_states)
        is_final_move = ended & ~jax.vmap(game.ended)(states)
        reward = is_final_move * jax.vmap(game.result)(next_states) * jax.vmap(game.side)(states)
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=ended - 1.0, prior_logits=logits, value=value * ~ended
        )
        return output, next_states

    logits, value = evaluate(states)
    return mctx.gumbel_muzero_policy(
        params=None,
        rng_key=jax.random.key(0),
        root=mctx.RootFnOutput(prior_logits=logits, value=value, embedding=states),
        recurrent_fn=expand_node,
        invalid_actions=~jax.vmap(game.legal_actions)(states),
        **options,
    )


@pytest.mark.parametrize("rescale", [True, False])
@pytest.mark.shipped
def test_gumbel_search_matches_mctx(rescale):
    states = sample_states(OTHELLO_6X6)
    # Without rescaling, mctx leaves values in [-1, 1], where the paper maps them to [0, 1].
    qtransform = functools.partial(
        mctx.qtransform_completed_by_mix_value,
        value_scale=0.1 if rescale else 0.05,
        rescale_values=rescale,
    )
    run_reference = functools.partial(
        run_mctx_gumbel_search,
        num_simulations=32,
        qtransform=qtransform,
        max_num_considered_actions=4,
        gumbel_scale=0,
    )
    with jax.numpy_rank_promotion("allow"):
        expected = jax.device_get(jax.jit(run_reference)(OTHELLO_6X6, states))
    actual = run_search(OTHELLO_6X6, states, Gumbel(c_scale=0.1, considered=4, rescale=rescale), 32)
    tree = expected.search_tree
    assert_array_equal(actual.visits, tree.children_visits[:, tree.ROOT_INDEX])
    assert_array_equal(actual.action, expected.action)
    assert_allclose(actual.probabilities, expected.action_weights, atol=1e-4)


def test_halving_schedule_matches_worked_example():
    assert build_halving_schedule(4, 16) == [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]
    assert build_halving_schedule(1, 3) == [0, 1, 2]


def compute_minimax_value(position):
    return boards.solve_position(*boards.to_plain_board(position))


@pytest.fixture(scope="module")
def endgames():
    """Non-terminal 4x4 Othello positions with at most four empty squares."""
    games = [boards.play_random_game(boards.OTHELLO_4X4, seed) for seed in range(40)]
    positions = [position for game in games for position in game[-6:-1]]
    return [
        position for position in positions if (position.get_board_and_moves()[0] == 0).sum() <= 4
    ]


@pytest.mark.parametrize("rule", [PUCT(c_puct=3.0), Gumbel(c_scale=0.1, rescale=False)])
def test_search_solves_endgames_with_passes_and_draws(rule, endgames):
    expected_values = [compute_minimax_value(position) for position in endgames]
    assert set(expected_values) == {-1, 0, 1}
    assert any(position.must_pass for position in endgames)

    states = boards.stack_positions(endgames)
    result = jax.device_get(run_search(boards.OTHELLO_4X4, states, rule, 300))
    for position, action, value in zip(endgames, result.action, expected_values, strict=True):
        assert -compute_minimax_value(position.apply_move(action)) == value
    assert_array_equal(np.round(result.value), expected_values)


class StrictSticks(boards.Sticks):
    """Sticks with a NaN result after an illegal move, which then propagates to the root's value."""

    def result(self, state):
        return jnp.where(state["left"] < 0, jnp.nan, super().result(state))


@jax.jit
def search_with_extreme_logits(rule, legal_logit, states):
    game = StrictSticks()

    def evaluate(states, node_number):
        legal = jax.vmap(game.legal_actions)(states)
        return jnp.where(legal, legal_logit, 1e35), jnp.zeros(len(legal))

    return search(game, states, evaluate, rule, 24, jax.random.key(0))


@pytest.mark.parametrize("legal_logit", [1e30, -np.inf, np.nan])
@pytest.mark.parametrize("rule", [PUCT(), Gumbel()])
def test_search_takes_only_legal_actions_for_extreme_logits(rule, legal_logit):
    result = jax.device_get(search_with_extreme_logits(rule, legal_logit, sample_states(STICKS)))
    legal = get_action_masks(STICKS)
    assert np.isfinite(result.value).all()
    assert (result.visits[~legal] == 0).all()
    assert legal[np.arange(len(legal)), result.action].all()


def test_puct_adds_root_noise_to_legal_actions_only_with_key():
    states, legal = sample_states(OTHELLO_6X6), get_action_masks(OTHELLO_6X6)
    prior, noisy_prior = (
        np.asarray(run_search(OTHELLO_6X6, states, PUCT(noise_fraction=0.25), 0, key).probabilities)
        for key in (None, jax.random.key(0))
    )
    logits, _ = apply_network(OTHELLO_6X6, states)
    assert_allclose(prior, special.softmax(np.where(legal, logits, -np.inf), axis=1), atol=1e-6)
    noise = noisy_prior - 0.75 * prior
    assert (noise[~legal] == 0).all()
    assert_allclose(np.maximum(noise, 0).sum(axis=1), 0.25, atol=1e-5)
    assert np.abs(noisy_prior - prior).max() > 0.05


def test_search_under_vmap_matches_separate_searches():
    def count_visits(c_puct):
        return run_search(STICKS, sample_states(STICKS), PUCT(c_puct=c_puct), SIMULATIONS).visits

    expected = [count_visits(0.25), count_visits(1.5)]
    assert not np.array_equal(*expected)
    assert_array_equal(jax.vmap(count_visits)(np.float32([0.25, 1.5])), expected)


def test_search_result_is_independent_of_batch_size():
    # A batch of more than 512 games uses a different `searchsorted` method in the backup.
    repeated_states = boards.stack_positions(sample_positions(STICKS) * 30)
    expected = run_search(STICKS, sample_states(STICKS), PUCT(), SIMULATIONS).visits
    actual = run_search(STICKS, repeated_states, PUCT(), SIMULATIONS).visits
    assert_array_equal(actual, np.tile(np.asarray(expected), (30, 1)))
