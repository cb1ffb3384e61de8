import io
import sys

import pytest
from helpers import boards
from PIL import Image

import purejaxrl as prl
from purejaxrl import cli
from purejaxrl.games import Position


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "an öthello"
    args = (
        "train AlphaZero othello --env.size 4 --env.opponent random --num-envs 8 --simulations 4 "
        "--num-updates 2 --batch-size 8 --torso.width 8 --opponents none --env-steps 512 "
        "--eval-episodes 0"
    ).split()
    assert cli.main([*args, f"--directory={path}"]) == 0
    return path


def select_first_legal_action(game, state, key):
    return Position(game, state).legal_actions[0]


def test_arena_command_matches_arena_function(run_command, run_directory, tmp_path):
    source = "def first(game, state, key):\r\n    return game.legal_actions(state).argmax()\r\n"
    (tmp_path / "player.py").write_text(source)
    output = run_command(
        f"arena '{run_directory}:4@seed=0' player.py:first --games 6 --key 3 --output out/a.gif"
    ).out
    run = prl.load(run_directory)
    game, policy = run.setup().env, run.policy()
    result = prl.arena(policy, select_first_legal_action, games=6, seed=3)
    assert repr(result) in output
    assert Image.open("out/a.gif").n_frames == (result.moves[0] >= 0).sum() + 1

    axes = prl.plot_game(game, result.moves[0][:1], policy).axes[0]
    probabilities = policy.search(game.start()).probabilities[game.legal_actions(game.start())]
    expected = [f"{100 * probability:.0f}" for probability in probabilities]
    assert [text.get_text() for text in axes.texts] == expected


def test_play_ignores_case_and_prompts_again_after_invalid_move(run_command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a1\n[red]x\n\nundo\nB1\r\nundo\n b1\nquit\n"))
    output = run_command("play greedy --game othello-4x4").out
    assert " 1  .  *  .  . " in output
    assert "a1 is illegal; choose from b1, a2, d3, c4" in output
    assert "'[red]x' is not a move" in output
    assert "no move to undo" in output
    assert output.count("White plays") == 2


def test_play_reports_result_of_finished_game(run_command, monkeypatch):
    all_moves = "\n".join(boards.OTHELLO_4X4.action_names() * 8)
    monkeypatch.setattr(sys, "stdin", io.StringIO(all_moves))
    output = run_command("play greedy --game othello-4x4 --colour White").out
    assert "You are white" in output
    assert output.splitlines()[-1].endswith(("wins", "a draw"))


def test_play_defaults_to_standard_othello(run_command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("quit\n"))
    assert " 3  .  .  .  *  .  .  .  . " in run_command("play greedy").out


def test_gtp_subprocess_plays_same_moves_as_policy(run_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compilation dominates the time.
    engine = prl.GTPEngine(
        [sys.executable, "-m", "purejaxrl", "gtp", run_directory, "--simulations", "4"]
    )
    policy = prl.load(run_directory).policy()
    actual, expected = (prl.arena(player, policy, games=6) for player in (engine, policy))
    assert (actual.moves == expected.moves).all()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train alphazero othello --env.size 7", "size must be 4, 6 or 8"),
        ("train alphazero othello --simulations 0", "simulations must be"),
        ("train alphazero CartPole-v1", "CartPole-v1"),
        ("arena nobody random", "'nobody' is not a run directory"),
        ("arena ~no-such-user/a random", "is not a run directory"),
        ("arena ~no-such-user/a.py:move random", "does not exist"),
        ("arena uct:1,000 random", "uct:N"),
        ("arena '{}@seed=3' random", "seed must be one of"),
        ("arena uct random --seed 3", "--key seeds the games"),
        ("arena random gtp:", "command is empty"),
        ("arena random random --output a.txt", "must end in"),
        ("arena '{}' random --game othello", "policy plays"),
        ("plot '{}' --values", "--values does not apply to a game"),
        ("play gtp:engine", "requires arena"),
    ],
)
def test_game_command_reports_invalid_input_in_one_line(
    get_error, run_directory, command_line, message
):
    assert message in get_error(command_line.format(run_directory))
