import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from purejaxrl.envs import View
from purejaxrl.replay import SelfPlayBuffer
from purejaxrl.replay.observation_storage import ObservationStorage
from purejaxrl.replay.self_play_buffer import SelfPlayTrajectory

make_empty_buffer = jax.jit(SelfPlayBuffer.empty, static_argnums=(1, 2, 3))
add_trajectory = jax.jit(SelfPlayBuffer.add)
sample_examples = jax.jit(SelfPlayBuffer.sample, static_argnames="count")
compute_value_targets = jax.jit(SelfPlayTrajectory.compute_value_targets)


def make_trajectory(ply_id, player_sign, ended, result, search_value=0.0):
    """Returns `[T, B]` plies whose observation is `ply_id`."""
    shape = ply_id.shape
    view = View(np.int32(ply_id)[..., None], np.ones((*shape, 2), bool))
    return SelfPlayTrajectory(
        observations=jax.vmap(ObservationStorage.from_view)(view),
        probabilities=np.full((*shape, 2), 0.5, np.float16),
        player_sign=np.float32(player_sign),
        search_value=np.full(shape, search_value, np.float32),
        is_random_move=np.zeros(shape, bool),
        ended=ended.astype(bool),
        result=np.float32(result),
    )


@pytest.mark.parametrize(
    ("value_lambda", "random_move_time", "expected"),
    [
        (1.0, None, [-1, 1, 1, -1, 0, 0]),
        (0.5, None, [-0.1875, 0.575, 0.75, -0.9, 0, 0.4]),
        (1.0, 1, [-0.4, 0.4, 1, -1, 0, 0]),
    ],
)
def test_value_targets_are_for_player_to_move(value_lambda, random_move_time, expected):
    # Player 1 wins the first game, and the second game is a draw.
    trajectory = make_trajectory(
        ply_id=np.zeros((6, 1)),
        player_sign=np.vstack([1, -1, -1, 1, 1, -1]),
        ended=np.vstack([0, 0, 0, 1, 0, 1]),
        result=np.vstack([0, 0, 0, -1, 0, 0]),
        search_value=np.vstack([0.2, 0.4, 0.6, -0.8, 0.4, 0.8]),
    ).replace(is_random_move=np.arange(6)[:, None] == random_move_time)
    assert_allclose(compute_value_targets(trajectory, value_lambda)[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(("capacity", "iteration_count"), [(500, 3), (23, 50), (7, 2)])
def test_self_play_buffer_stores_latest_finished_games(capacity, iteration_count):
    num_steps, num_envs, max_plies = 4, 3, 7
    rng, buffer = np.random.default_rng(0), None
    running_games, examples_by_iteration = [[] for _ in range(num_envs)], []
    for iteration, ply_id in enumerate(np.arange(14 * 12).reshape(14, num_steps, num_envs)):
        player_sign = rng.choice([-1, 1], ply_id.shape)
        result = rng.choice([-1, 0, 1], ply_id.shape)
        initial_ply_count = np.array([len(game) for game in running_games])
        ended, examples = np.zeros(ply_id.shape, bool), []
        for env_index, time in np.ndindex(num_envs, num_steps):
            game = running_games[env_index]
            game.append((ply_id[time, env_index], player_sign[time, env_index]))
            # No game ends in the first iteration, so the buffer is still empty after it.
            if len(game) == max_plies or (iteration and rng.random() < 0.2):
                ended[time, env_index] = True
                examples += [(label, sign * result[time, env_index]) for label, sign in game]
                game.clear()
        examples_by_iteration.append(examples)

        trajectory = make_trajectory(ply_id, player_sign, ended, result * ended)
        if buffer is None:
            buffer = make_empty_buffer(trajectory, max_plies, capacity, iteration_count)
        buffer = add_trajectory(buffer, trajectory, initial_ply_count, 1.0)

        latest = examples_by_iteration[-iteration_count:]
        expected = [example for examples in latest for example in examples][-capacity:]
        batch = jax.device_get(sample_examples(buffer, jax.random.key(iteration), 2000))
        assert (int(buffer.size), batch.is_valid) == (len(expected), bool(expected))
        if expected:
            assert set(zip(batch.observation[:, 0], batch.value, strict=True)) == set(expected)
