import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from purejaxrl.experiments.storage.migrations.format_1 import order_sweep_names
from purejaxrl.experiments.storage.migrations.upgrade import LegacyArrays

# A library state is at the root of a checkpoint, or inside a user's state.
at_any_path = pytest.mark.parametrize("prefix", ["", "learners/0/"])


def make_template(arrays):
    return {path: jax.ShapeDtypeStruct(array.shape, array.dtype) for path, array in arrays.items()}


def add_prefix(prefix, arrays):
    return {prefix + path: array for path, array in arrays.items()}


def assert_upgrades_to(saved, expected):
    actual = LegacyArrays(saved, 1).upgrade(make_template(expected))
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        assert_array_equal(actual[path], array, path, strict=True)


@at_any_path
def test_c51_support_bounds_become_reward_extremes(prefix):
    bounds = np.float32([-1, 4])
    expected = {
        "support_bounds": bounds,
        "reward_statistics/extremes": bounds,
        "reward_statistics/sums": np.zeros(2, np.float32),
        "reward_statistics/count": np.zeros((), np.float32),
    }
    assert_upgrades_to({f"{prefix}bounds": bounds}, add_prefix(prefix, expected))


@at_any_path
@pytest.mark.parametrize(
    ("first_index", "expected_size", "expected_indices", "final_observations"),
    [
        (-1, 5, [-1, -1, 0, -1, 1], [102, 104, 0]),
        (0, 4, [1, -1, 0, -1, 1], [102, 104, 0, 0]),
        (-1, 2, [-1, -1, -1, -1, 0], [104, 0]),
    ],
    ids=["complete", "overwritten", "smaller"],
)
def test_replay_buffer_keeps_stored_final_observations(
    prefix, first_index, expected_size, expected_indices, final_observations
):
    # Five steps of one environment. Step 2 has final observation 1, and the newer step 4 has 0.
    observations = [0, 1, 2, 3, 4, 50]
    saved = {
        "frames/rows/observation": np.float32([*observations, 104, 102])[:, None],
        "cutoff": np.int32([first_index, -1, 1, -1, 0]),
        "cutoff_owner": np.int32([4, 2]),
        "cutoff_head": np.array(1, np.int32),
        "head": np.array(0, np.int32),
        "size": np.array(5, np.int32),
    }
    expected = {
        "observations/data/observation": np.float32(observations + final_observations)[:, None],
        "truncation_index": np.int32(expected_indices),
        "truncation_source_index": np.int32(final_observations) % 100,
        "truncation_write_index": np.array(np.count_nonzero(final_observations), np.int32),
        "write_index": np.array(0, np.int32),
        "size": np.array(expected_size, np.int32),
    }
    prefix += "replay/"
    assert_upgrades_to(add_prefix(prefix, saved), add_prefix(prefix, expected))


@at_any_path
def test_unscaled_actions_are_shifted_to_new_center(prefix):
    zeros, shifted = np.zeros(4, np.float32), np.float32([-10, 3, 0, 0])
    biases = ["params/policy_head/bias", "worker_params/policy_head/bias"]
    unchanged = {
        "horizon": np.array(8, np.int32),
        "optimizer_state/0/mu/params/policy_head/bias": zeros,
    }
    saved = unchanged | dict.fromkeys(biases, zeros) | {"recent/action": zeros[None]}
    expected = unchanged | dict.fromkeys(biases, shifted) | {"pending_steps/action": shifted[None]}
    bounds = {
        "action_space/low": np.float32([10, -np.inf, -1, 2]),
        "action_space/high": np.float32([np.inf, -3, np.inf, 4]),
    }
    assert_upgrades_to(add_prefix(prefix, saved) | bounds, add_prefix(prefix, expected))


def test_only_environment_dtypes_are_widened():
    saved_paths = "actors/env_state/x", "replay/frames/rows/observation", "iteration"
    paths = "actors/env_state/x", "replay/observations/data/observation", "iteration"
    saved = LegacyArrays(dict.fromkeys(saved_paths, np.array(3, np.int32)), 1)
    actual = saved.upgrade(dict.fromkeys(paths, jax.ShapeDtypeStruct((), np.float32)))
    assert [actual[path].dtype for path in paths] == [np.float32, np.float32, np.int32]


def test_sweep_order_comes_from_metrics_header(tmp_path):
    assert order_sweep_names(["gamma", "rate"], tmp_path) == ["gamma", "rate"]
    (tmp_path / "metrics.csv").write_text("rate,gamma,seed,env_steps,metric/rate\r\n")
    assert order_sweep_names(["gamma", "rate"], tmp_path) == ["rate", "gamma"]
