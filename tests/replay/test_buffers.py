"""Tests of both replay buffers against Python references. Each step has a unique integer id."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import purejaxrl as prl
from purejaxrl.replay import BestEpisodeReplayBuffer, CircularReplayBuffer
from purejaxrl.replay.observation_storage import ObservationStorage

GAMMA, N_STEP = 0.5, 3


@jax.jit
def add_and_read_all(buffer, trajectory):
    """Returns the updated buffer, the written indices, and the transition at every index."""
    buffer, index = buffer.add(trajectory)
    return buffer, index, buffer.get_n_step_transitions(jnp.arange(buffer.capacity), N_STEP, GAMMA)


@functools.partial(jax.jit, static_argnames="count")
def sample_indices(buffer, count):
    return buffer.sample_indices(jax.random.key(0), count)


def make_view(step_id):
    step_id = np.asarray(step_id, np.int32)
    return prl.View({"id": step_id}, (step_id[..., None] % np.array([2, 3])) == 0)


def make_empty_buffer(buffer_class, num_envs, *args, **kwargs):
    view = make_view([0] * num_envs)
    return jax.jit(lambda: buffer_class.empty(view, jnp.int32(0), *args, **kwargs))()


def make_trajectory(length, num_envs, time_limit, termination_probability=0.2):
    """Returns steps whose observation and action are their id.

    The final observation is the next step's id, or the negated id at the end of an episode.
    """
    rng = np.random.default_rng(0)
    step_id = np.arange(1, length * num_envs + 1, dtype=np.int32).reshape(length, num_envs)
    terminated = rng.random(step_id.shape) < termination_probability
    truncated = np.zeros(step_id.shape, bool)
    episode_length = np.zeros(num_envs, int)
    for time in range(length):
        truncated[time] = (episode_length + 1 == time_limit) & ~terminated[time]
        episode_length = np.where(terminated[time] | truncated[time], 0, episode_length + 1)
    final_view = make_view(np.where(terminated | truncated, -step_id, step_id + num_envs))
    reward = rng.integers(-2, 3, step_id.shape).astype(np.float32)
    return prl.Trajectory(make_view(step_id), step_id, reward, terminated, truncated, final_view)


def iterate_chunks(trajectory, chunk_length):
    """Yields the end time and the steps of each chunk."""
    for start in range(0, len(trajectory.reward), chunk_length):
        times = slice(start, start + chunk_length)
        yield times.stop, jax.tree.map(lambda leaf, times=times: leaf[times], trajectory)


def compute_reference_transition(trajectory, end_time, step_id):
    """Returns the reward, discount, termination flag and final id of one n-step transition."""
    time, env_index = divmod(step_id - 1, trajectory.reward.shape[1])
    reward = 0
    for length in range(1, N_STEP + 1):
        reward += GAMMA ** (length - 1) * trajectory.reward[time, env_index]
        if trajectory.ended[time, env_index] or time + 1 == end_time or length == N_STEP:
            break
        time += 1
    final_id = trajectory.final_view.observation["id"][time, env_index]
    return reward, GAMMA**length, trajectory.terminated[time, env_index], final_id


def assert_stored_transitions(buffer, transitions, trajectory, end_time, expected_ids):
    """Asserts that exactly `expected_ids` are stored, with the reference's n-step transitions."""
    transitions = jax.device_get(transitions)
    actual = jax.tree.map(lambda leaf: leaf[transitions.weight == 1], transitions)
    step_ids = actual.action.tolist()
    assert sorted(step_ids) == sorted(expected_ids)
    assert int(buffer.size) == len(step_ids)
    assert_array_equal(actual.view.observation["id"], step_ids)

    reward, discount, terminated, final_id = np.transpose(
        [compute_reference_transition(trajectory, end_time, step_id) for step_id in step_ids]
    )
    assert_allclose(
        [actual.reward, actual.discount, actual.terminated], [reward, discount, terminated]
    )
    jax.tree.map(
        lambda leaf, expected: assert_array_equal(leaf[terminated == 0], expected[terminated == 0]),
        actual.final_view,
        make_view(final_id),
    )


@pytest.mark.parametrize(
    ("capacity", "num_envs", "chunk_length", "time_limit"),
    [(3, 1, 1, 2), (3, 3, 1, 1), (7, 2, 3, 3), (12, 3, 4, 2), (50, 4, 2, 5), (100, 3, 5, 20)],
)
def test_circular_buffer_stores_latest_n_step_transitions(
    capacity, num_envs, chunk_length, time_limit
):
    trajectory = make_trajectory(120, num_envs, time_limit, 0.2 / time_limit)
    buffer = make_empty_buffer(CircularReplayBuffer, num_envs, capacity, time_limit)
    for end_time, chunk in iterate_chunks(trajectory, chunk_length):
        buffer, index, transitions = add_and_read_all(buffer, chunk)
        assert_array_equal(np.asarray(buffer.action)[index], chunk.action.ravel())
        step_count = end_time * num_envs
        expected_ids = range(max(0, step_count - capacity) + 1, step_count + 1)
        assert_stored_transitions(buffer, transitions, trajectory, end_time, expected_ids)


@pytest.mark.parametrize("chunk_length", [1, 8])
def test_circular_buffer_has_no_gaps_after_truncation_overflow(chunk_length):
    # Only the first half has truncations, so the size decreases and then recovers.
    trajectory = make_trajectory(64, num_envs=2, time_limit=2)
    truncated = trajectory.truncated & (trajectory.action < 64)
    trajectory = trajectory.replace(terminated=trajectory.ended & ~truncated, truncated=truncated)
    buffer = make_empty_buffer(CircularReplayBuffer, 2, capacity=32, truncation_interval=1000)
    truncation_capacity, sizes = len(buffer.truncation_source_index), []
    for end_time, chunk in iterate_chunks(trajectory, chunk_length):
        buffer, _, transitions = add_and_read_all(buffer, chunk)
        first_id = max(1, 2 * end_time - 31)
        truncated_ids = trajectory.action[:end_time][truncated[:end_time]]
        if len(truncated_ids) >= truncation_capacity:
            first_id = max(first_id, truncated_ids[-truncation_capacity])
        expected_ids = set(range(first_id, 2 * end_time + 1))
        assert_stored_transitions(buffer, transitions, trajectory, end_time, expected_ids)
        assert set(np.asarray(buffer.action)[sample_indices(buffer, 1000)].tolist()) == expected_ids
        sizes.append(int(buffer.size))
    assert sizes[len(sizes) // 2 - 1] < sizes[-1] == 32


@pytest.mark.parametrize(("capacity", "size"), [(3, 3), (1000, 1000), (1000, 10)])
def test_circular_buffer_samples_stored_indices_uniformly(capacity, size):
    buffer = make_empty_buffer(CircularReplayBuffer, 1, capacity, truncation_interval=16)
    buffer = buffer.replace(size=size, write_index=size % capacity)
    counts = np.bincount(sample_indices(buffer, 100_000))
    assert len(counts) == size
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(
    ("capacity", "num_envs", "chunk_length"), [(4, 1, 3), (12, 3, 2), (300, 5, 10)]
)
def test_best_episode_buffer_evicts_lowest_return_first(capacity, num_envs, chunk_length):
    trajectory = make_trajectory(120, num_envs, time_limit=4)
    buffer = make_empty_buffer(BestEpisodeReplayBuffer, num_envs, capacity)
    rewards = dict(zip(trajectory.action.ravel().tolist(), trajectory.reward.ravel(), strict=True))
    finished_episodes, evicted_episode = [], []
    running_episodes = [[] for _ in range(num_envs)]
    for end_time, chunk in iterate_chunks(trajectory, chunk_length):
        for (time, env_index), step_id in np.ndenumerate(chunk.action):
            if step_id > capacity:
                if not evicted_episode:
                    evicted_episode = min(
                        finished_episodes, key=lambda episode: sum(map(rewards.get, episode))
                    )
                    finished_episodes.remove(evicted_episode)
                evicted_episode.pop(0)
            running_episodes[env_index].append(int(step_id))
            if chunk.ended[time, env_index]:
                finished_episodes.append(running_episodes[env_index])
                running_episodes[env_index] = []
        buffer, _, transitions = add_and_read_all(buffer, chunk)
        episodes = evicted_episode, *finished_episodes, *running_episodes
        expected_ids = [step_id for episode in episodes for step_id in episode]
        assert_stored_transitions(buffer, transitions, trajectory, end_time, expected_ids)


def test_observation_storage_preserves_dtypes_and_packs_booleans():
    rng = np.random.default_rng(0)
    observation = {
        "bits": rng.random((5, 7, 11)) < 0.5,
        "bytes": rng.integers(0, 256, (5, 70)).astype(np.uint8),
        "index": np.arange(5, dtype=np.int32),
    }
    view, index = prl.View(observation), np.array([8, 0, 3, 4, 1])
    storage = jax.jit(lambda: ObservationStorage.empty(view, 9).write(index, view))()
    actual = jax.jit(ObservationStorage.read)(storage, index)
    jax.tree.map(functools.partial(assert_array_equal, strict=True), actual, view)
    assert storage.data.observation["bits"].nbytes == 9 * 12
