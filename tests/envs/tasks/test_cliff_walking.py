import subprocess
import sys

import jax
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv

import purejaxrl as prl

KEY = jax.random.key(0)


def test_cliff_walking_transitions_match_gymnasium():
    env, reference = prl.make("cliffwalking-v0"), CliffWalkingEnv()
    state, view = env.reset(KEY)
    assert (view.observation, env.time_limit) == (reference.start_state_index, 200)
    assert f"{env.observation_space} {env.action_space}" == "Discrete(48) Discrete(4)"
    cells, actions = np.divmod(np.arange(48 * 4, dtype=np.int32), 4)
    step = jax.vmap(lambda cell, action: env.step(KEY, state.replace(cell=cell), action)[1])
    actual = jax.device_get(jax.jit(step)(cells, actions))
    expected = [reference.P[cell][action] for cell, action in zip(cells, actions, strict=True)]
    rows = zip(actual.final_view.observation, actual.reward, actual.terminated, strict=True)
    assert [[(1.0, *row)] for row in rows] == expected


def test_cliff_walking_passes_check_env():
    prl.check_env("CliffWalking-v0")


def test_grids_module_does_not_import_gymnax():
    script = "import sys, purejaxrl.envs.tasks.grids; assert 'gymnax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
