import pytest

import purejaxrl as prl
from purejaxrl.presets import PRESETS
from purejaxrl.training import plan_iterations

# The Brax presets need an optional package, so `tests/suites` runs them.
PRESET_NAMES = [(agent, env) for agent in PRESETS for env in PRESETS[agent] if "brax" not in env]


def assert_valid_training_plan(preset):
    _, log_iterations = plan_iterations(*preset, log_points=50)
    assert len(log_iterations) == 50


@pytest.mark.parametrize(("agent_name", "env_name"), PRESET_NAMES)
def test_preset_is_valid_and_ignores_letter_case(agent_name, env_name):
    preset = prl.preset(agent_name.upper(), env_name.lower())
    assert preset.env.name == env_name
    assert_valid_training_plan(preset)


def test_accelerator_preset_is_valid():
    preset = prl.preset("alphazero", "othello", accelerator=True)
    assert isinstance(preset.agent.torso, prl.ResNet)
    assert_valid_training_plan(preset)


def test_preset_error_lists_available_environments():
    with pytest.raises(prl.ConfigError, match=r"no preset for Catch-bsuite, only for CartPole-v1"):
        prl.preset("ppo", "Catch-bsuite")


def test_ppo_preset_solves_cartpole():
    assert prl.run(*prl.preset("ppo", "CartPole-v1"), progress=False).scores.item() >= 475
