import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import purejaxrl as prl

PAGE = Path(__file__).parents[1] / "docs" / "exporting.md"
DISABLE_IMPORTS = "import sys; sys.modules.update(dict.fromkeys(['purejaxrl', 'flax']))\n"


def test_manual_policy_solves_gymnasium_env_and_runs_without_purejaxrl(tmp_path, monkeypatch):
    *export_snippets, load_snippet = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(export_snippets), namespace := {})
    assert namespace["total"] == 500
    command = [sys.executable, "-c", DISABLE_IMPORTS + load_snippet]
    assert subprocess.check_output(command, text=True) == "[1 0]\n"


@pytest.mark.parametrize(
    "agent",
    [
        prl.SAC(normalize_observations=True, torso=prl.MLP((8,))),
        prl.PPO(memory=prl.LSTM(4), torso=prl.MLP((8,))),
    ],
    ids=["sac", "lstm"],
)
def test_exported_policy_matches_original(agent):
    env, observation = prl.make("Pendulum-v1"), np.array([0.6, 0.8, -3], np.float32)
    policy = jax.jit(lambda key: agent.policy(env, agent.init(env, key)))(jax.random.key(0))
    act = jax.jit(lambda observation, memory: policy.act(observation, memory=memory))
    serialized = jax.export.export(act)(observation, policy.initial_memory()).serialize()
    _, recurrent_state = act(observation, policy.initial_memory())
    actual_action, _ = jax.export.deserialize(serialized).call(observation, recurrent_state)
    expected_action, _ = act(observation, recurrent_state)
    assert_allclose(actual_action, expected_action)
