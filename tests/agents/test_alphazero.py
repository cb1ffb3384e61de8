import re

import jax
import numpy as np
import pytest
from helpers import boards
from helpers.agent_methods import collect_batch, index_tree, infer_state_shapes, init_state
from helpers.probes import assert_close, assert_config_error, record_compilations
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl.games import Position

KEY = jax.random.key(0)
INIT_KEY, _ = jax.random.split(KEY)  # the key that `train` passes to `init`
OTHELLO, STICKS = boards.OTHELLO_4X4, boards.Sticks(opponent="random")
SMALL = prl.AlphaZero(
    num_envs=32,
    num_steps=8,
    simulations=8,
    window=8,
    batch_size=64,
    num_updates=4,
    learning_rate=1e-2,
    anneal_learning_rate=False,
    torso=prl.MLP((32,), "relu"),
    opponents=(),
)
GATED = SMALL.replace(gating=True, gate_period=2, gate_games=16, search="puct", opponents="random")


class SticksWithTracedSize(boards.Sticks):
    max_plies: int = 9


def train_agent(agent, game=STICKS, iteration_count=2, key=KEY):
    env_steps = iteration_count * agent.steps_per_iteration
    return prl.train(agent, game, key, env_steps, log_points=2)


def test_alphazero_learns_custom_game_with_consecutive_moves():
    policy = train_agent(SMALL.replace(sampled_plies=2), iteration_count=80).policy
    # The player to move at nine sticks wins, by taking two at a time and so keeping the turn.
    start = STICKS.start()
    assert policy.value(STICKS.observe(start)) > 0.6
    search_result = policy.search(start)
    assert search_result.value > 0.8
    assert_allclose(search_result.probabilities.sum(), 1, rtol=1e-5)
    last_state = Position.replay(STICKS, [2, 2, 1])[-1].state
    legal_actions = STICKS.legal_actions(last_state)
    assert policy.act(STICKS.observe(last_state), legal_actions=legal_actions)[0] == 0
    assert prl.evaluate(policy, STICKS, KEY, 64).mean() > 0.9


def test_alphazero_learns_that_white_wins_4x4_othello():
    result = train_agent(SMALL.replace(sampled_plies=3, random_share=0), OTHELLO, 300)
    assert result.policy.value(OTHELLO.observe(OTHELLO.start())) < -0.5
    assert result.metrics["episode_return"][-1] < -0.5
    assert 10 < result.metrics["episode_length"][-1] < 14


def test_collect_applies_all_symmetries_to_boards_masks_and_targets():
    agent = SMALL.replace(num_steps=24, batch_size=2048)
    _, batch, _ = collect_batch(agent, OTHELLO, init_state(agent, OTHELLO))
    observations, legal_actions = np.asarray(batch.observation), np.asarray(batch.legal_actions)
    assert_array_equal(observations[..., 2].reshape(-1, 16), legal_actions[:, :16])
    assert_array_equal(legal_actions[:, 16], ~legal_actions[:, :16].any(axis=1))
    assert_allclose((np.asarray(batch.probabilities) * legal_actions).sum(axis=1), 1, atol=2e-3)
    after_one_move = observations[observations[..., :2].sum(axis=(1, 2, 3)) == 5]
    assert len(np.unique(after_one_move, axis=0)) == 8


def test_update_is_skipped_until_first_game_ends():
    agent = SMALL.replace(num_steps=2, num_envs=128)
    result = train_agent(agent, iteration_count=1)
    assert_close(result.state.params, init_state(agent, STICKS, INIT_KEY).params, 1e-6)
    assert np.isnan(result.metrics["value_loss"]).all()
    with pytest.warns(UserWarning, match="few games have ended"):
        agent.review(result.metrics, final=True)


def test_gating_rejection_restores_params_and_optimizer_state():
    initial_state = init_state(GATED, STICKS, INIT_KEY)
    assert_close(initial_state.best, (initial_state.params, initial_state.optimizer_state), 0)
    result = train_agent(GATED.replace(gate_threshold=1.0))
    metrics, state = result.metrics, result.state
    assert metrics["gate/losses"][-1] > 0
    assert (metrics["gate/rejected"].tolist(), metrics["gate/accepted"].sum()) == ([0, 1], 0)
    assert sum(metrics[f"gate/{name}"].sum() for name in ("wins", "draws", "losses")) == 16
    assert_close((state.params, state.optimizer_state), initial_state.best, 1e-6)
    assert_close(result.policy.params, initial_state.params, 1e-6)


def test_gating_accepts_win_fraction_equal_to_threshold():
    metrics = train_agent(GATED.replace(gate_threshold=1.0)).metrics
    wins, losses = (float(metrics[f"gate/{name}"][-1]) for name in ("wins", "losses"))
    for margin, accepted_count in ((0, 1), (0.01, 0)):
        state = train_agent(GATED.replace(gate_threshold=wins / (wins + losses) + margin)).state
        assert state.accepted == accepted_count
        assert state.optimizer_state[0].count == 8 * accepted_count
        assert_close(state.best, (state.params, state.optimizer_state), 0)


def test_train_supports_vmap_and_reuses_program_for_new_coefficients():
    def train_run(seed, c_puct):
        return train_agent(GATED.replace(c_puct=c_puct), key=jax.random.key(seed)).metrics

    batched_metrics = jax.jit(jax.vmap(train_run))(np.array([0, 1]), np.array([1.0, 2.0]))
    for _ in range(2):  # the call after a compilation may evict the program and compile it again
        assert_close(index_tree(batched_metrics, 0), train_run(0, 1.0), 1e-3)
    with record_compilations() as program_names:
        second_metrics = train_run(1, 2.0)
    assert program_names == []
    assert_close(index_tree(batched_metrics, 1), second_metrics, 1e-3)


def test_gated_sweep_resumes_exactly_and_saves_accepted_networks(tmp_path):
    agent, game = GATED.replace(rating_period=4), OTHELLO.replace(opponent="greedy")
    options = {"sweep": {"gate_threshold": [0.0, 1.0]}, "log_points": 3, "progress": False}
    uninterrupted_run = prl.run(agent, game, 12 * 256, **options)
    prl.run(agent, game, 12 * 256, directory=tmp_path, callback=lambda _: True, **options)
    assert prl.load(tmp_path).policy(best=True, gate_threshold=1).simulations == 8
    prl.run(agent, game, 12 * 256, directory=tmp_path, **options)
    run = prl.load(tmp_path)
    assert run.metrics.equals(uninterrupted_run.metrics)
    assert_close(run.state(gate_threshold=0), uninterrupted_run.state(gate_threshold=0), 0)
    assert run.state(gate_threshold=0).replay_buffer.size > 1000
    accepted_policies = run.accepted(gate_threshold=0)
    assert list(accepted_policies) == [0, 512, 1024, 1536, 2048, 2560, 3072]
    assert_close(accepted_policies[3072], run.policy(gate_threshold=0, best=True), 0)
    assert list(run.accepted(gate_threshold=1)) == [0]
    assert ((run.scores >= 0) & (run.scores <= 1)).all()
    points = run.metrics["points/random"].sel(gate_threshold=0, seed=0).values
    axes = run.plot().axes[0]
    assert_allclose(axes.lines[0].get_ydata(), 400 * np.log10(points / (1 - points)), atol=1e-2)
    assert axes.get_title() == "AlphaZero on othello-4x4"


@pytest.mark.parametrize("torso", [prl.ResNet(4, 1), prl.ResMLP(8, 1, "bfloat16")])
def test_step_preserves_shape_and_dtype_and_lowers_for_accelerators(torso):
    agent = GATED.replace(torso=torso, search="gumbel", opponents="uct").validate(OTHELLO)
    before = infer_state_shapes(agent, OTHELLO)
    traced = jax.jit(prl.AlphaZero.step).trace(agent, OTHELLO, before)
    assert traced.out_info[0] == before
    program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert not re.findall(r"callback|infeed|outfeed|lapack|[<x](?:f|u?i)64>.*shift", program)
    assert "xf64" not in program


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        (SMALL.replace(simulations=0), OTHELLO, {}, "simulations must be an integer >= 1"),
        (SMALL, prl.make("CartPole-v1"), {}, "AlphaZero needs a two-player game.*CartPole-v1"),
        (prl.PPO(), OTHELLO, {}, "othello-4x4 is a two-player game"),
        (SMALL.replace(opponents=["edax"]), OTHELLO, {}, "unknown entry of opponents 'edax'"),
        (SMALL, OTHELLO.replace(opponent="edax"), {}, "unknown opponent 'edax'"),
        (
            SMALL,
            SticksWithTracedSize(),
            {},
            "SticksWithTracedSize fails under jit.*pytree_node=False",
        ),
        (SMALL.replace(buffer_size=10), OTHELLO, {}, "less than one game"),
        (GATED.replace(gate_period=99), OTHELLO, {}, "gate_period=99 needs"),
        (SMALL, OTHELLO, {"target_return": 0.9}, "needs eval_every"),
        (SMALL, OTHELLO, {"episode_log": 5}, "not games"),
    ],
)
def test_run_rejects_invalid_game_settings(agent, env, options, message):
    with assert_config_error(message):
        prl.run(agent, env, 1024, **options)
