import sys

import numpy as np
import pytest
from helpers import boards
from numpy.testing import assert_array_equal

import purejaxrl as prl
from purejaxrl.games import Position, pgx_adapter


@pytest.fixture(scope="module")
def connect_four():
    return prl.make("PGX/Connect_Four")


def test_connect_four_starts_with_player_0_and_reports_winner(connect_four):
    positions = Position.replay(connect_four, "abababa")
    assert [position.mover for position in positions[:3]] == [0, 1, 0]
    assert positions[-1].format_status() == "black 4, white 3; black wins"
    assert Position.replay(connect_four, "cabababa")[-1].format_status().endswith("white wins")
    _, action_by_cell = positions[2].get_board_and_moves()
    assert action_by_cell[4, 0] == 0


def test_connect_four_symmetry_reflects_columns(connect_four):
    states = [Position.replay(connect_four, moves)[-1].state for moves in ("abb", "gff")]
    observations = np.stack([connect_four.observe(state) for state in states])
    reflected = connect_four.symmetries().transform_observations(observations, np.array([1, 1]))
    assert_array_equal(reflected, observations[::-1])


def test_tic_tac_toe_uct_never_loses_and_games_replay():
    game = prl.make("pgx/tic_tac_toe")
    result = prl.arena("uct:400", "random", game, games=16, opening_plies=0)
    assert result.losses == 0 < result.wins
    assert all(Position.replay(game, moves)[-1].ended for moves in result.moves)
    assert len(boards.play_random_game(game, 0)) <= game.max_plies + 1


def test_pgx_game_error_has_install_command_if_pgx_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pgx", None)
    monkeypatch.setattr(pgx_adapter, "_load_game", pgx_adapter._load_game.__wrapped__)
    with pytest.raises(prl.ConfigError, match=r"pip install '\.\[pgx\]'"):
        prl.make("pgx/hex")
