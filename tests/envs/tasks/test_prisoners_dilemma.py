import itertools

import jax
import numpy as np
import pytest
from helpers.probes import assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.envs.tasks.dilemma_opponents import OPPONENTS
from purejaxrl.envs.tasks.opponents import OpponentInput
from purejaxrl.experiments.overrides import apply_overrides

NAME = "PrisonersDilemma-v0"
MOVES = ("move", "opponent_move", "seen_move", "seen_opponent_move", "opponent")


def parse_moves(text):
    return np.array(["CD".index(letter) for letter in text], np.int32)


@jax.jit
def run_episodes(env, keys, actions):
    def step(state, inputs):
        key, action = inputs
        return env.step(key, state, action)

    def run_episode(key):
        state, _ = env.reset(key)
        return jax.lax.scan(step, state, (jax.random.split(key, len(actions)), actions))[1]

    return jax.vmap(run_episode)(keys)


def collect_episodes(learner_moves, episode_count=1, **settings):
    """Returns the `[episode_count, rounds]` time steps of a fixed sequence of moves."""
    env = prl.make(NAME, log_info=MOVES, **settings)
    keys = jax.random.split(jax.random.key(0), episode_count)
    return jax.device_get(run_episodes(env, keys, parse_moves(learner_moves)))


def test_opponents_match_worked_examples():
    replies = {
        "always-cooperate": "CCCCCCCC",
        "always-defect": "DDDDDDDD",
        "tit-for-tat": "CCDDCCDC",
        "grim-trigger": "CCDDDDDD",
        "pavlov": "CCDCCCDD",
        "contrite-tit-for-tat": "CCDDCCDC",
        "net-nice": "CCDDCCDC",
    }
    steps = collect_episodes("CDDCCDCC", 64, opponents=list(replies), noise=0)
    expected = np.stack([*map(parse_moves, replies.values())])[
        steps.info["opponent"][:, 0].astype(int)
    ]
    assert len(np.unique(steps.info["opponent"])) == len(replies)
    assert (steps.info["opponent_move"] == expected).all()
    assert (steps.reward == np.array([[1, -1], [2, 0]])[parse_moves("CDDCCDCC"), expected]).all()


@pytest.mark.parametrize(
    ("name", "tolerance", "opponent_moves", "learner_moves", "replies"),
    [
        # Its C is observed as D, so it accepts retaliation. Later it is provoked, then content.
        ("contrite-tit-for-tat", 0, "DDCCDDC", "CDDDDCC", "CCCDDCC"),
        ("contrite-tit-for-tat", 0, "DCC", "DDC", "CDC"),
        ("net-nice", 0, "DDCCCD", "CCDDDC", "CCCCDC"),
        ("net-nice", 1, "CCDD", "DDDC", "CDDC"),
    ],
)
def test_opponents_respond_to_their_observed_moves(
    name, tolerance, opponent_moves, learner_moves, replies
):
    params, memory, actual = prl.make(NAME, tolerance=tolerance).params, 0, ""
    for time, pair in enumerate(
        zip(parse_moves(opponent_moves), parse_moves(learner_moves), strict=True), 1
    ):
        defect_prob, memory = OPPONENTS[name](OpponentInput(time, *pair, memory), params)
        actual += "CD"[int(defect_prob)]
    assert actual == replies


def test_noise_is_shared_and_does_not_affect_payoffs():
    pool = ["Tit For Tat", "generous_tit_for_tat", "RANDOM"]
    steps = collect_episodes("CDCD", 6000, opponents=pool, defection_noise=0.3)
    move, reply, observed_move, observed_reply, opponent = (
        steps.info[name].astype(int) for name in MOVES
    )
    assert (opponent == opponent[:, :1]).all()
    assert_allclose(np.bincount(opponent[:, 0]) / 6000, 1 / 3, atol=0.02)
    for actual_moves, observed_moves in ((move, observed_move), (reply, observed_reply)):
        assert_allclose(
            [observed_moves[actual_moves == value].mean() for value in (0, 1)],
            [0.15, 0.7],
            atol=0.02,
        )
    assert (observed_move * observed_reply)[move + reply == 0].mean() == pytest.approx(
        0.15**2, abs=0.01
    )
    rates = [
        [
            reply[:, 1:][(opponent[:, 1:] == index) & (observed_move[:, :-1] == last)].mean()
            for last in (0, 1)
        ]
        for index in range(3)
    ]
    assert rates[0] == [0, 1]
    assert_allclose(rates[1:], [[0, 0.9], [0.5, 0.5]], atol=0.03)
    assert (steps.reward == np.array([[1, -1], [2, 0]])[move, reply]).all()
    assert (
        steps.view.observation[..., :3]
        == 1 - 2 * np.stack([observed_move, observed_reply, move], -1)
    ).all()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"window": 2}, [1, -1, 1, -1, 1, -1, 0.75]),
        ({"observation": "summary"}, [1, -1, 1, -1, 1, -1, 1 / 3, 1 / 3, 1 / 3, 0.75]),
        ({"observation": "history"}, [1, -1, 1, -1, 1, -1, 1, 1, 1, 0, 0, 0, 0.75]),
    ],
)
def test_observation_modes_after_three_of_four_rounds(settings, expected):
    steps = collect_episodes("CDCD", rounds=4, noise=0, reward="mean", **settings)
    assert_allclose(steps.view.observation[0, 2], expected, rtol=1e-6)
    assert not steps.view.observation[0, 3].any()
    assert steps.reward[0].tolist() == [0, 0, 0, (1 + 2 - 1 + 2) / 4]
    assert steps.terminated[0].tolist() == [False, False, False, True]
    assert not steps.truncated.any()


def test_mean_reward_terminates_at_time_limit():
    steps = collect_episodes("CCC", rounds=3, noise=0, reward="mean", continuation=0.9999)
    assert (steps.reward[0].tolist(), steps.terminated[0].tolist()) == ([0, 0, 1], [0, 0, 1])


def test_random_length_is_unobserved_and_truncated_at_limit():
    steps = collect_episodes("CCC", 4000, rounds=3, continuation=0.8)
    assert_allclose(steps.terminated.mean(axis=0), 0.2, atol=0.02)
    assert (steps.truncated[:, 2] == ~steps.terminated.any(axis=1)).all()
    assert not steps.final_view.observation[..., -1].any()


def test_time_limit_follows_rounds_and_log_info_can_be_empty():
    env = prl.make(prl.make(NAME, noise=0.3), rounds=100)
    assert (env.time_limit, env.params.noise) == (100, 0.3)
    assert "CD" in env.log_info
    assert prl.make(prl.make(env, log_info=()), noise=0).log_info == ()


def tolerate_one_defection(inputs, params):
    defection_count = inputs.memory + inputs.other
    return (inputs.round == 0) | (defection_count >= 2), defection_count


def test_custom_opponent_moves_and_best_reply():
    steps = collect_episodes("DCDCC", opponents=tolerate_one_defection, noise=0)
    assert (steps.info["opponent_move"] == parse_moves("DCCDD")).all()
    # CCCDD: the game ends before the opponent responds to the second defection.
    env = prl.make(NAME, opponents=tolerate_one_defection, noise=0, rounds=5)
    assert prl.best_reply_total(env) == -1 + 1 + 1 + 2 + 2


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({"noise": 0}, 61),
        ({"opponents": "tit-for-tat"}, 43.3),
        ({"opponents": "pavlov"}, 65.464),
        ({"opponents": ["always-cooperate", "random"]}, (120 + 60) / 2),
        ({"opponents": "always-cooperate", "continuation": 0.5}, 2 / (1 - 0.5)),
    ],
)
def test_best_reply_total_matches_known_values(settings, total):
    assert prl.best_reply_total(prl.make(NAME, **settings)) == pytest.approx(total, abs=1e-3)


def test_best_reply_total_matches_game_tree_search():
    def search_game_tree(net_defections, rounds):
        reply, values = int(net_defections > 0), []
        for move in (0, 1):
            values.append([[1, -1], [2, 0]][move][reply])
            for observed_move, observed_reply in (
                itertools.product((0, 1), repeat=2) if rounds > 1 else ()
            ):
                probability = noise[move][observed_move] * noise[reply][observed_reply]
                values[-1] += probability * search_game_tree(
                    net_defections + observed_move - observed_reply, rounds - 1
                )
        return max(values)

    noise = [[0.85, 0.15], [0.2, 0.8]]
    env = prl.make(NAME, opponents="net nice", rounds=5, defection_noise=0.2)
    assert prl.best_reply_total(env) == pytest.approx(search_game_tree(0, 5), abs=1e-5)


def test_noise_payoffs_and_continuation_are_traced():
    changes = {"env.noise": 0, "env.payoff_dc": 3, "env.continuation": 0.9}
    env = prl.make(NAME, opponents=["pavlov", "random"])
    _, changed_env = apply_overrides(prl.PPO(), env, changes)
    assert jax.tree.structure(changed_env) == jax.tree.structure(env)
    assert jax.vmap(lambda noise: prl.make(env, noise=noise))(np.zeros(2)).params.noise.shape == (
        2,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opponents": ["pavlov", "tit for tot"]}, "^unknown opponent .* 'tit-for-tat'"),
        ({"opponents": []}, "opponents must be a list"),
        ({"opponents": 3}, "opponents must be a list"),
        ({"opponents": lambda inputs, params: 0}, "^opponents: <lambda> must take two"),
        ({"opponents": lambda inputs, params: (0, 0.5)}, "memory must be an integer"),
        ({"noise": 1.5}, "noise must be a number >= 0 and <= 1"),
        ({"defection_noise": -0.1}, "defection_noise must be"),
        ({"continuation": 2}, "continuation must be"),
        ({"generosity": 2}, "generosity must be"),
        ({"payoff_dc": np.inf}, "payoff_dc must be"),
        ({"rounds": 0}, "^rounds must be"),
        ({"observation": "sumary"}, "did you mean 'summary'"),
        ({"observation": "history", "window": 3}, "window=3 needs"),
        ({"reward": "total"}, "unknown reward"),
    ],
)
def test_dilemma_rejects_invalid_settings(settings, message):
    with assert_config_error(message):
        prl.make(NAME, **settings)


def test_best_reply_total_rejects_other_env():
    with assert_config_error("env must be PrisonersDilemma-v0"):
        prl.best_reply_total(prl.make("Hotelling-v0"))
