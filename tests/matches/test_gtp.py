import random
import shutil
import sys
import textwrap

import psutil
import pytest
from helpers import boards
from helpers.boards import OTHELLO_4X4

import purejaxrl as prl
from purejaxrl.games import COLOURS, Position
from purejaxrl.matches import gtp_client
from purejaxrl.matches.gtp_server import serve_gtp
from purejaxrl.search import GreedyPlayer

GRHINO_PATH = shutil.which("gtp-rhino") or shutil.which("/usr/games/gtp-rhino")


@pytest.fixture(autouse=True)
def reduce_id_timeout(monkeypatch):
    monkeypatch.setattr(gtp_client, "_ID_TIMEOUT_SECONDS", 0.1)


def get_responses(*lines, game=OTHELLO_4X4):
    responses = list(serve_gtp(GreedyPlayer(), game, lines))
    assert all(response.find("\n\n") == len(response) - 2 for response in responses)
    return [response.strip() for response in responses]


def format_play_commands(moves):
    names = OTHELLO_4X4.action_names()
    return [f"play {COLOURS[ply % 2]} {names[action]}" for ply, action in enumerate(moves)]


def test_server_responses_follow_protocol():
    expected_responses = {
        "\ufeffprotocol_version\r\n": "= 2",
        "7 name # who?": "=7 purejaxrl",
        "known_command genmove": "= true",
        "known_command _ignore_command": "= false",
        "8 __init__": "?8 unknown command",
        "boardsize 19": "? unacceptable size",
        "boardsize 8": "=",
        "komi 6.5": "=",
        "undo": "? cannot undo",
        "play white d3": "? illegal move",
        "play black a1": "? illegal move",
        "play black pass": "? illegal move",
        "play black z9": "? syntax error",
        "play red d3": "? syntax error",
        "play black": "? syntax error",
        "PLAY\tB D3": "=",
        "play w c3": "=",
        "final_score": "? cannot score",
        "quit": "=",
    }
    lines = ["", "# a comment", *expected_responses, "name"]
    assert get_responses(*lines, game=prl.make("othello")) == list(expected_responses.values())


def test_server_accepts_explicit_and_implied_passes():
    positions, ply = boards.find_game_with_pass(OTHELLO_4X4)
    final = positions[-1]
    commands = format_play_commands(final.moves)
    score = (
        f"= {'B' if final.margin > 0 else 'W'}+{abs(int(final.margin))}" if final.margin else "= 0"
    )
    for lines in (commands, [line for line in commands if "pass" not in line]):
        assert get_responses(*lines, "final_score", "genmove b") == [
            *"=" * len(lines),
            score,
            "= pass",
        ]
    assert get_responses(*commands[:ply], f"genmove {COLOURS[ply % 2]}")[-1] == "= pass"
    response = get_responses(*commands[:ply], f"genmove {COLOURS[1 - ply % 2]}")[-1]
    assert positions[ply + 1].apply_move(response[2:]).moves[ply] == 16


def test_server_position_unchanged_by_error_or_reg_genmove_and_restored_by_undo():
    lines = ["reg_genmove b", "play b a1", "showboard", "genmove b", "showboard", "undo"]
    initial, _, _, unchanged, move, changed, _, restored = get_responses(
        "showboard", *lines, "showboard"
    )
    assert initial == unchanged == restored != changed
    assert Position.start(OTHELLO_4X4).apply_move(move[2:]).mover == 1


def create_script_engine(tmp_path, body, timeout=20):
    """Returns an engine that executes `body` for each command, and then reports success."""
    script = tmp_path / "an engine é.py"
    source = "import sys, time\nfor line in sys.stdin:\n{}\n    print('=\\n', flush=True)\n"
    script.write_text(source.format(textwrap.indent(body, "    ")))
    return prl.GTPEngine([sys.executable, "-S", script], timeout)


@pytest.mark.parametrize(
    ("body", "timeout", "message"),
    [
        ("if 'genmove' in line: sys.exit(1)", 20, "exited before responding to 'genmove black'"),
        ("time.sleep(600)", 0.3, "did not respond to 'boardsize 4' within timeout=0.3 s"),
        ("while True: print('thinking')", 0.3, "did not respond"),
        ("print('? no\\r\\n\\r', flush=True)", 20, "rejected 'boardsize 4': no"),
        ("if 'genmove' in line: print('= A1')", 20, r"engine é\.py.*a1 is illegal"),
    ],
)
def test_client_reports_engine_failure_and_stops_process(tmp_path, body, timeout, message):
    with pytest.raises(prl.MatchError, match=message):
        prl.arena(
            create_script_engine(tmp_path, body, timeout),
            "greedy",
            OTHELLO_4X4,
            games=40,
            opening_plies=0,
        )
    children = psutil.Process().children()
    assert not [
        child for child in children if child.status() == "zombie" or "-S" in child.cmdline()
    ]


def test_client_reports_missing_executable():
    with pytest.raises(prl.MatchError, match="cannot start no-such-engine"):
        prl.arena("random", prl.GTPEngine("no-such-engine -l 1"), OTHELLO_4X4)


@pytest.mark.skipif(not GRHINO_PATH, reason="needs Debian's grhino, which .ci/run installs")
def test_client_completes_games_against_grhino():
    result = prl.arena("greedy", prl.GTPEngine(f"{GRHINO_PATH} -l 1 -b 0"), "othello", games=4)
    assert all(Position.replay(result.game, moves)[-1].ended for moves in result.moves)
    assert (result.moves == 64).any()
    assert result.losses >= 3


def test_server_responds_once_to_each_random_line():
    generator = random.Random(0)
    commands = get_responses("list_commands")[0][2:].replace("quit", "").split()
    arguments = ["b", "white", "pass", "4", "-1", "1e999", "9" * 5000, "é", "\u0664", "\ud800", "="]
    arguments += ["_ignore_command", "a\0", "# c", "\x1b[0m", *OTHELLO_4X4.action_names()]
    lines = [
        f"{index} {generator.choice(commands + arguments[:9])} "
        + " ".join(generator.choices(arguments, k=generator.randrange(4)))
        for index in range(1000)
    ]
    responses = get_responses(*lines, "clear_board", "\u0664 name", "na\0me", "showboard")
    assert [response.split()[0][1:] for response in responses[:1000]] == [*map(str, range(1000))]
    assert {response[0] for response in responses} == {"=", "?"}
    assert responses[1000:] == [
        "=",
        "? unknown command",
        "= purejaxrl",
        *get_responses("showboard"),
    ]


MOCK_ENGINE = """
import random, sys, time
seed, mode = int(sys.argv[1]), sys.argv[2]
generator, write = random.Random(seed), sys.stdout.buffer.write
noise = [b"= Welcome", b"=== engine ===", b"? for help", b"=", b"=7 A1", b""]
noise += [b"\\xff\\0", b"=" * 9000]
def write_noise():
    write(b"".join(line + b"\\n" for line in generator.choices(noise, k=8)))
write(b"= Greeting\\n\\n")
write_noise()
sys.stdout.flush()
time.sleep(0.3 * (mode == "slow"))
for line in sys.stdin.buffer:
    tokens = line.split()
    command_id = tokens.pop(0) if tokens[0].isdigit() and mode != "no ids" else b""
    status = b"?" if tokens[0].isdigit() else b"="
    if mode == "logging":
        write_noise()
    text = b" " + b"-".join(tokens) if tokens[0] == b"genmove" else b""
    if mode == "garbage" and generator.random() < 0.5:
        status, text = generator.choice([b"=", b"?", b""]), generator.randbytes(20)
        if generator.random() < 0.3:
            break
    write(status + command_id + text + b"\\r\\n\\r\\n")
    sys.stdout.flush()
"""


def create_mock_engine(seed, mode, timeout=20):
    """Returns an engine that writes a random banner, and responds to `genmove` by echoing it."""
    return prl.GTPEngine([sys.executable, "-S", "-c", MOCK_ENGINE, seed, mode], timeout)


@pytest.mark.parametrize("mode", ["ids", "no ids", "logging", "slow"])
def test_client_matches_responses_to_commands(mode):
    start = Position.start(OTHELLO_4X4)
    for seed in range(2):
        with create_mock_engine(seed, mode).connect(OTHELLO_4X4) as request_move:
            responses = [
                *map(request_move, (start, start.apply_move(start.legal_actions[0]), start))
            ]
        assert responses == ["genmove-black", "genmove-white", "genmove-black"]


def test_client_reports_random_responses_as_match_errors():
    for seed in range(5):
        with pytest.raises(prl.MatchError):
            prl.arena(create_mock_engine(seed, "garbage", 0.2), "greedy", OTHELLO_4X4, games=40)


@pytest.mark.parametrize("command", [5, None, "a\0b", "~\0", ["\ud800"], "'"])
def test_engine_rejects_invalid_command(command):
    with pytest.raises(prl.ConfigError, match=r"command|cannot start"):
        prl.arena(prl.GTPEngine(command), "greedy", OTHELLO_4X4)
