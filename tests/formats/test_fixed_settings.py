"""A format 1 run keeps the environment that it trained on, although `make` has new defaults."""

import json

import pytest
from helpers.toy import TINY_PPO

import purejaxrl as prl
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.storage.migrations.format_1 import find_fixed_settings


def add_fixed_settings(directory):
    """Edits run.json as the migration from format 1 would."""
    manifest = json.loads((directory / "run.json").read_text())
    settings = manifest["settings"]
    settings["fixed_settings"] = find_fixed_settings(settings["env"], manifest["sweep_names"])
    (directory / "run.json").write_text(json.dumps(manifest))


def test_fixed_settings_apply_to_every_sweep_point(tmp_path):
    env, point = prl.make("CartPole-v1"), {"env.masscart": 3.0}
    options = {"sweep": {"env.masscart": [1.0, 3.0]}, "eval_episodes": 0, "progress": False}
    paused = prl.run(TINY_PPO, env, 32, directory=tmp_path, max_seconds=0, **options)
    assert paused.setup(**point).env.params.total_mass == 3.1
    add_fixed_settings(tmp_path)
    for run in (prl.run(TINY_PPO, env, 32, directory=tmp_path, **options), prl.load(tmp_path)):
        assert run.setup(**point).env.params.total_mass == 1.1


@pytest.mark.parametrize(
    ("name", "settings", "format_1_settings", "other_settings"),
    [
        ("CartPole-v1", {"length": 1.0}, {"polemass_length": 0.05}, {"polemass_length": 0.3}),
        ("MetaMaze-misc", {}, {"truncation_is_terminal": False}, {"max_steps_in_episode": 9}),
    ],
)
def test_fixed_settings_let_unchanged_script_resume(
    name, settings, format_1_settings, other_settings, tmp_path
):
    options = {"directory": tmp_path, "eval_episodes": 0, "progress": False}
    saved_env = prl.make(name, **settings, **format_1_settings)
    saved = prl.run(TINY_PPO, saved_env, 32, max_seconds=0, **options).settings
    add_fixed_settings(tmp_path)
    with pytest.raises(prl.ConfigError, match=f"{next(iter(other_settings))} was"):
        prl.run(TINY_PPO, prl.make(name, **settings, **other_settings), 32, **options)
    env = prl.make(name, **settings)
    for run in (prl.run(TINY_PPO, env, 32, **options), prl.load(tmp_path, env=env)):
        assert run.status.item() == "finished"
        assert serialize_config(run.setup().env) == saved["env"]
