import pytest

import purejaxrl as prl


def test_play_reads_scripted_moves_as_keyboard_input(capsys):
    position = prl.play("greedy", "othello-4x4", moves="b1 undo a1 A2")
    assert len(position.moves) == 2
    assert position.game.action_names()[position.moves[0]] == "a2"
    assert capsys.readouterr().out.count("White plays") == 2


@pytest.mark.parametrize("player", [prl.GTPEngine("engine"), lambda *_: 0], ids=["gtp", "function"])
def test_play_rejects_gtp_engine_and_function(player):
    with pytest.raises(prl.ConfigError, match="must be an AlphaZero policy or a built-in player"):
        prl.play(player, "othello-4x4")
