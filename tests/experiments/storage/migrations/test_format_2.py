import jax
import numpy as np
import pytest

import purejaxrl as prl
from purejaxrl.experiments.storage.checkpoint_cache import restore_pytree
from purejaxrl.experiments.storage.migrations.format_2 import match_paths
from purejaxrl.experiments.storage.migrations.upgrade import LegacyArrays

LIBRARY_PATHS = {
    "since_sync": "steps_since_target_update",
    "warm_up": "warmup_steps_remaining",
    "bounds": "support_bounds",
    "recent/view/observation": "pending_steps/view/observation",
    "episodes": "episode_counts",
    "recorded_steps/rows/episode": "recorded_steps/data/episode",
    "recorded_losses/head": "recorded_losses/write_index",
    "tables/plies": "self_play_state/ply_counts",
    "window/added": "replay_buffer/example_counts",
    "window/recent/frames/rows/observation": (
        "replay_buffer/pending_steps/observations/data/observation"
    ),
    "window/recent/side": "replay_buffer/pending_steps/player_sign",
    "window/recent/strays": "replay_buffer/pending_steps/is_random_move",
    "replay/cutoff": "replay/truncation_index",
    "replay/cutoff_owner": "replay/truncation_source_index",
    "replay/cutoff_head": "replay/truncation_write_index",
    "replay/links": "replay/next_index",
    "replay/upcoming": "replay/next_write_index",
    "replay/open_return": "replay/running_return",
    "priorities/highest": "priorities/max_priority",
    "actors/env_state/open_length": "actors/env_state/running_length",
    "params/head/bias": "params/head/bias",
}


@pytest.mark.parametrize("prefix", ["", "learners/0/", "window/"])
def test_match_paths_renames_library_fields_at_any_path(prefix):
    expected = {prefix + old: prefix + new for old, new in LIBRARY_PATHS.items()}
    assert match_paths(expected.keys(), set(expected.values())) == expected


def test_match_paths_keeps_names_that_template_has():
    assert match_paths(LIBRARY_PATHS, LIBRARY_PATHS) == {path: path for path in LIBRARY_PATHS}


@pytest.mark.parametrize(
    "expected",
    [
        {"spread": "exploration_std"},
        {"spread": "temperature"},
        {"spread": "temperature", "exploration_std": "exploration_std"},
        {"spread": "exploration_std", "temperature": "temperature"},
        {"td3/spread": "td3/exploration_std", "sac/spread": "sac/temperature", "spread": "spread"},
    ],
    ids=["td3", "sac", "sac subclass", "td3 subclass", "ensemble"],
)
def test_match_paths_selects_new_name_by_template(expected):
    assert match_paths(expected.keys(), set(expected.values())) == expected


def test_match_paths_keeps_observation_keys_inside_renamed_field():
    expected = {
        f"replay/frames/rows/observation/{key}": f"replay/observations/data/observation/{key}"
        for key in ("head", "write_index", "rows", "frames/rows", "a.b")
    }
    assert match_paths(expected.keys(), set(expected.values())) == expected


def test_match_paths_keeps_path_without_match():
    saved = ["window/value", "since_sync"]
    assert match_paths(saved, ["replay_buffer/size"]) == {path: path for path in saved}


@pytest.mark.parametrize("saved_format", [1, 2])
def test_restore_pytree_renames_paths_of_earlier_formats(saved_format):
    scalar = jax.ShapeDtypeStruct((), np.float32)
    template = {"replay": {"write_index": scalar}, "head": scalar}
    old = LegacyArrays({"replay/head": np.float32(1), "head": np.float32(2)}, saved_format)
    new = {"replay/write_index": np.float32(3), "head": np.float32(4)}
    restored = restore_pytree(template, [old, new], "state")
    assert restored["replay"]["write_index"].tolist() == [1, 3]
    assert restored["head"].tolist() == [2, 4]
    with pytest.raises(prl.ConfigError, match="replay/write_index is absent, expected float32"):
        restore_pytree(template, dict(old), "state")
