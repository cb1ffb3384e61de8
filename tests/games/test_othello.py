import itertools

import jax
import numpy as np
import pgx
import pytest
from helpers import boards
from numpy.testing import assert_array_equal

import purejaxrl as prl
from purejaxrl.games import Position
from purejaxrl.search import RandomPlayer

OTHELLO = prl.make("othello")
PASS_ACTION = 64
observe_state = jax.jit(prl.Othello.observe)


@pytest.mark.shipped
def test_othello_matches_known_perft_counts():
    expected_counts = [4, 12, 56, 244, 1396, 8200, 55092, 390216]
    batch_size = expected_counts[-2]  # every level is padded to this size, so it compiles once
    step_batch = jax.jit(jax.vmap(OTHELLO.step))
    compute_masks = jax.jit(jax.vmap(OTHELLO.legal_actions))
    states = jax.tree.map(lambda leaf: np.full(batch_size, leaf), OTHELLO.start())
    state_count = 1
    for expected_count in expected_counts:
        parent_index, action = np.nonzero(np.asarray(compute_masks(states))[:state_count])
        state_count = len(action)
        assert state_count == expected_count
        parent_index, action = np.resize(parent_index, batch_size), np.resize(action, batch_size)
        parents = jax.tree.map(lambda leaf, index=parent_index: np.asarray(leaf)[index], states)
        states = step_batch(parents, action)


@pytest.mark.shipped
def test_othello_matches_pgx_in_random_games():
    pgx_env, game_count = pgx.make("othello"), 1024

    def play_ply(carry, key):
        states, pgx_states = carry
        is_running = ~jax.vmap(OTHELLO.ended)(states)
        discs = jax.vmap(OTHELLO.observe)(states)[..., :2]
        is_equal = (discs == pgx_states.observation).all((1, 2, 3))
        is_equal &= (jax.vmap(OTHELLO.legal_actions)(states) == pgx_states.legal_action_mask).all(1)
        # After the end, the player passes. pgx needs two passes to end a game with empty squares.
        action = RandomPlayer().select_moves(OTHELLO, states, key)
        next_pgx_states = jax.vmap(pgx_env.step)(pgx_states, action)
        return (jax.vmap(OTHELLO.step)(states, action), next_pgx_states), {
            "is_consistent": (is_equal & ~pgx_states.terminated) | ~is_running,
            "is_pass": is_running & (action == PASS_ACTION),
            "pgx_rewards": next_pgx_states.rewards,
        }

    @jax.jit
    def play_games():
        pgx_states = jax.vmap(pgx_env.init)(jax.random.split(jax.random.key(0), game_count))
        initial = OTHELLO.starts(game_count), pgx_states
        keys = jax.random.split(jax.random.key(1), 76)
        (states, final_pgx_states), history = jax.lax.scan(play_ply, initial, keys)
        return history | {
            "result": jax.vmap(OTHELLO.result)(states),
            "pgx_terminated": final_pgx_states.terminated,
            "pgx_black_index": pgx_states.current_player,
        }

    games = jax.device_get(play_games())
    assert games["is_consistent"].all()
    assert games["pgx_terminated"].all()
    assert games["is_pass"].sum() > 250
    expected = games["pgx_rewards"].sum(axis=0)[np.arange(game_count), games["pgx_black_index"]]
    assert_array_equal(games["result"], expected)
    assert set(expected.tolist()) == {-1, 0, 1}


@pytest.mark.parametrize(("size", "game_count"), [(4, 20), (6, 8), (8, 4)])
@pytest.mark.shipped
def test_othello_matches_python_reference(size, game_count):
    game = prl.make(f"Othello-{size}x{size}")
    for seed in range(game_count):
        positions = boards.play_random_game(game, seed)
        for position, next_position in itertools.pairwise(positions):
            successors = boards.list_successors(*boards.to_plain_board(position))
            assert position.legal_actions == sorted(successors)
            next_board, _ = boards.to_plain_board(next_position)
            assert next_board == successors[next_position.moves[-1]]
        board, colour = boards.to_plain_board(positions[-1])
        assert boards.list_successors(board, colour) == {}
        assert positions[-1].margin == np.sum(board)


def test_othello_has_standard_initial_position_and_square_names():
    position, names = Position.start(OTHELLO), OTHELLO.action_names()
    board, _ = position.get_board_and_moves()
    assert [names[square] for square in np.flatnonzero(board == 1)] == ["e4", "d5"]
    assert [names[action] for action in position.legal_actions] == ["d3", "c4", "f5", "e6"]
    assert position.apply_move(" D3 ").moves == position.apply_move(19).moves == (19,)


def test_othello_observation_is_for_player_to_move():
    position = Position.start(OTHELLO).apply_move("d3")
    observation = np.asarray(observe_state(OTHELLO, position.state))
    board, _ = position.get_board_and_moves()
    assert_array_equal(observation[..., 0], board == -1)
    assert_array_equal(observation[..., 1], board == 1)
    assert np.flatnonzero(observation[..., 2]).tolist() == position.legal_actions
    black_moves = sorted(boards.list_successors(board.tolist(), 1))
    assert np.flatnonzero(observation[..., 3]).tolist() == black_moves
    discs_only = observe_state(OTHELLO.replace(show_moves=False), position.state)
    assert_array_equal(discs_only, observation[..., :2])


def test_othello_symmetries_transform_board_and_actions_consistently():
    game = prl.make("othello", size=6)
    position, symmetries = boards.play_random_game(game, 0)[9], game.symmetries()

    @jax.jit
    def apply_all_symmetries(states):
        return (
            symmetries.transform_observations(jax.vmap(game.observe)(states), np.arange(8)),
            symmetries.transform_actions(jax.vmap(game.legal_actions)(states), np.arange(8)),
        )

    observations, masks = jax.device_get(
        apply_all_symmetries(boards.stack_positions([position] * 8))
    )
    assert len({observation.tobytes() for observation in observations}) == 8
    for observation, mask in zip(observations.astype(int), masks, strict=True):
        board = (observation[..., 0] - observation[..., 1]).tolist()
        assert np.flatnonzero(mask).tolist() == sorted(boards.list_successors(board, 1))
    assert (symmetries.actions[:, -1] == 36).all()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("othello", {"size": 7}, "size must be 4, 6 or 8, got 7"),
        ("othello-5x5", {}, "size must be 4, 6 or 8, got 5"),
        ("othello", {"size": 10}, "size must be 4, 6 or 8"),
        ("othello", {"sise": 6}, "did you mean 'size'"),
        ("othelo", {}, "did you mean 'othello'"),
        ("pgx/backgammon", {}, "unknown two-player pgx game"),
    ],
)
def test_make_rejects_invalid_game(name, settings, message):
    with pytest.raises(prl.ConfigError, match=message):
        prl.make(name, **settings)
