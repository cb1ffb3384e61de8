import itertools

import numpy as np
import pytest
import scipy
from helpers import boards
from helpers.boards import OTHELLO_4X4
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl.games import Position
from purejaxrl.matches.ratings import compute_elo, compute_score_interval


def select_first_legal_action(game, state, key):
    return Position(game, state).legal_actions[0]


def test_arena_alternates_colours_varies_openings_and_counts_points():
    result = prl.arena("greedy", select_first_legal_action, OTHELLO_4X4, games=40)
    assert_array_equal(result.moves[::2, :3], result.moves[1::2, :3])
    assert len({tuple(moves[:3]) for moves in result.moves}) > 10
    for index, moves in enumerate(result.moves):
        positions, colour = Position.replay(OTHELLO_4X4, moves), index % 2
        sign = 1 - 2 * colour
        # Checking every move is slow, so it is limited to the first 8 games.
        for position, next_position in itertools.pairwise(positions[3:] if index < 8 else []):
            margins = [
                position.apply_move(action).margin * sign for action in position.legal_actions
            ]
            if position.mover == colour:
                assert next_position.margin * sign == max(margins)
            else:
                assert next_position.moves[-1] == position.legal_actions[0]
        disc_margin = positions[-1].get_board_and_moves()[0].sum() * sign
        assert positions[-1].ended
        assert (result.margins[index], result.points[index]) == (
            disc_margin,
            (1 + np.sign(disc_margin)) / 2,
        )
    assert min(result.wins, result.draws, result.losses) > 0
    assert result.score == pytest.approx((result.wins + result.draws / 2) / 40)


def test_arena_is_reproducible_by_seed_and_uct_beats_random():
    result, same_seed_result, other_seed_result = (
        prl.arena(" UCT:5e1", "random", OTHELLO_4X4, games=40, seed=seed) for seed in (1, 1, 2)
    )
    assert_array_equal(result.moves, same_seed_result.moves)
    assert (result.moves != other_seed_result.moves).any()
    assert result.interval[0] > 0.55


def test_arena_supports_consecutive_moves_by_one_player():
    result = prl.arena("uct:300", "uct:300", boards.Sticks(), games=3, opening_plies=0)
    assert result.points.tolist() == [1, 0, 1]


def test_arena_counts_resignation_as_loss():
    result = prl.arena("greedy", lambda *_: "Resign", OTHELLO_4X4, games=40, opening_plies=0)
    assert result.wins == 40


@pytest.mark.parametrize(
    ("move", "message"),
    [("A1", "a1 is illegal"), (16, "pass is illegal"), (99, "99 is not a move"), (None, "None is")],
)
def test_arena_reports_illegal_move_with_player_name(move, message):
    def select_invalid_move(game, state, key):
        return move

    with pytest.raises(
        prl.MatchError, match=rf"player a \(select_invalid_move\), in game 1 .*{message}"
    ):
        prl.arena(select_invalid_move, "greedy", OTHELLO_4X4, games=40, opening_plies=0)


@pytest.mark.parametrize(
    ("player", "options", "message"),
    [
        ("random", {"game": None}, "requires game"),
        ("random", {"game": prl.make("CartPole-v1")}, "two-player game.*CartPole-v1"),
        ("gredy", {}, "did you mean 'greedy'"),
        ("uct:0", {}, "uct:N"),
        ("random:3", {}, "uct:N"),
        (3, {}, "a player must be"),
        ("random", {"games": 0}, "games must be"),
    ],
)
def test_arena_rejects_invalid_arguments(player, options, message):
    with pytest.raises(prl.ConfigError, match=message):
        prl.arena(player, "random", **{"game": OTHELLO_4X4} | options)


def test_ratings_match_wilson_interval_and_logistic_elo():
    for wins in (0, 13, 40):
        expected = scipy.stats.binomtest(wins, 40).proportion_ci(method="wilson")
        assert_allclose(compute_score_interval(wins / 40, 40), expected, atol=1e-6)
    assert_allclose(
        compute_elo(np.array([0.5, 10 / 11, 1 / 11, 1])), [0, 400, -400, 798.25], atol=0.01
    )
