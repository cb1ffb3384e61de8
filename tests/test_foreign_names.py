import dataclasses

import pytest

import purejaxrl as prl
from purejaxrl import foreign_names
from purejaxrl.agents import AGENTS
from purejaxrl.experiments.overrides import apply_overrides


@pytest.mark.parametrize(
    ("agent_class", "name", "expected"),
    [
        (prl.PPO, "target_kl", "did you mean 'max_kl'"),
        (prl.PPO, "clip_coef", "did you mean 'clip_eps'"),
        (prl.PPO, "clip_range_vf", "did you mean 'value_clip_eps'"),
        (prl.PPO, "vf_coef", "did you mean 'value_coef'.*twice"),
        (prl.PPO, "ent_coef", "did you mean 'entropy_coef'"),
        (prl.PPO, "n_steps", "did you mean 'num_steps'"),
        (prl.PPO, "batch_size", "did you mean 'num_minibatches'"),
        (prl.PPO, "learning_starts", "no equivalent PPO field"),
        (prl.PPO, "total_timesteps", "'env_steps' of prl.run"),
        (prl.PPO, "Gamma", "did you mean 'gamma'"),
        (prl.A2C, "target_kl", "no equivalent A2C field"),
        (prl.DQN, "n_steps", "did you mean 'n_step'"),
        (prl.DQN, "target_network_frequency", "did you mean 'target_period'.*gradient steps"),
        (prl.DQN, "ent_coef", "no equivalent"),
        (prl.C51, "end_e", "did you mean 'epsilon_end'"),
        (prl.TD3, "policy_noise", "did you mean 'target_noise'"),
        (prl.TD3, "policy_frequency", "did you mean 'policy_delay'"),
        (prl.SAC, "ent_coef", "did you mean 'temperature'"),
        (prl.SAC, "q_lr", "did you mean 'critic_learning_rate'"),
        (prl.SAC, "target_update_interval", "no equivalent"),
    ],
)
def test_foreign_name_is_translated_in_constructors_and_sweeps(agent_class, name, expected):
    with pytest.raises(prl.ConfigError, match=expected):
        agent_class(**{name: 1})
    with pytest.raises(prl.ConfigError, match=expected):
        apply_overrides(agent_class(), None, {name: 1})


def test_foreign_name_equivalents_are_agent_fields():
    field_names = {field.name for agent in AGENTS.values() for field in dataclasses.fields(agent)}
    assert set().union(*foreign_names._EQUIVALENTS.values()) <= field_names
