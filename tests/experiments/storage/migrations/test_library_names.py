import functools
import json
from pathlib import Path

import pytest

import purejaxrl as prl
from purejaxrl.envs.adapters.auto_reset import AutoResetAdapter
from purejaxrl.envs.adapters.mujoco import MujocoAdapter
from purejaxrl.envs.tasks.opponents import OpponentInput, OpponentPool
from purejaxrl.experiments.storage.config_diff import diff_configs
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.storage.migrations.library_names import restore_original_names

# The config of each public class, function and agent method, as purejaxrl 0.3.0 serialized it.
FORMAT_1_CONFIGS = json.loads(Path(__file__).with_name("format-1-configs.json").read_text())


def find_public_object(dotted_name):
    """Returns the attribute of `prl` with this name, or None if there is none."""
    return functools.reduce(lambda x, name: getattr(x, name, None), dotted_name.split("."), prl)


def test_public_objects_keep_their_format_1_fingerprint():
    """A name in `mismatches` needs an entry in library_names.py."""
    mismatches = {}
    for name, saved in FORMAT_1_CONFIGS.items():
        if (value := find_public_object(name)) is not None:
            current = serialize_config(value)
            if restore_original_names(current) != saved or list(diff_configs(saved, current)):
                mismatches[name] = current, saved
    assert not mismatches


@pytest.mark.parametrize(
    ("value", "original_name"),
    [
        (MujocoAdapter, "Physics"),
        (AutoResetAdapter.step, "Resetting.step"),
        (OpponentInput, "Seen"),
        (OpponentPool, "Pool"),
    ],
)
def test_renamed_class_equals_its_saved_config(value, original_name):
    saved, current = [{"type": f"purejaxrl.{original_name}"}], serialize_config([value])
    assert restore_original_names(current) == saved
    assert not list(diff_configs(saved, current))


def test_diff_compares_fields_of_renamed_class():
    saved = {"type": "purejaxrl.Physics", "fields": {"task": "a", "episode_length": 5}}
    changes = diff_configs(saved, serialize_config(MujocoAdapter("a", 6)), "simulator")
    assert list(changes) == ["simulator.episode_length was 5 and is now 6"]


def test_diff_reports_different_library_class():
    changes = diff_configs({"type": "purejaxrl.Physics"}, serialize_config(OpponentPool), "x")
    assert list(changes) == ["x was purejaxrl.Physics and is now purejaxrl.OpponentPool"]


def test_user_names_and_strings_are_not_renamed():
    user_class = type("MujocoAdapter", (), {"__module__": "__main__"})
    config = serialize_config([user_class, {"type": "purejaxrl.MujocoAdapter"}])
    assert restore_original_names(config) == config
