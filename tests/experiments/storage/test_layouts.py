"""A saved run stores each agent's field names and pytree paths, so changes need a migration.

As a script, this module rewrites layouts.json from the current code.
"""

import json
from pathlib import Path

import jax
import pytest

import purejaxrl as prl
from purejaxrl.agents import AGENTS
from purejaxrl.experiments.execution.plan import prepare_run_config
from purejaxrl.experiments.storage.config_serialization import serialize_config
from purejaxrl.experiments.storage.migrations.format_2 import match_paths
from purejaxrl.training import init_state_and_policy

LAYOUTS_PATH = Path(__file__).with_name("layouts.json")
# What layouts.json held in format 2. It must never be rewritten.
FORMAT_2_LAYOUTS = json.loads(Path(__file__).with_name("layouts-format-2.json").read_text())
# These enable the optional parts of a state, in each agent that has the field.
AGENT_OPTIONS = {
    "torso": prl.MLP(()),
    "memory": prl.GRU(2),
    "normalize_observations": True,
    "prioritized": True,
    "gating": True,
    "recorded_workers": (0,),
}
ENV_NAMES = dict.fromkeys(["ddpg", "td3", "sac"], "Pendulum-v1") | {"alphazero": "othello-4x4"}
# This case has the states of a task, of every wrapper and of the episode log.
WRAPPED_CASE = "wrapped-env"
WRAPPERS = {"sticky_actions": 0.1, "action_repeat": 2, "frame_difference": True, "frame_stack": 2}
CASES = [*AGENTS, WRAPPED_CASE]


def compute_layout(case):
    """Returns the agent's field names, and the paths in its state (0) and its policy (1)."""
    is_wrapped = case == WRAPPED_CASE
    agent_class = prl.PQN if is_wrapped else AGENTS[case]
    fields = list(serialize_config(agent_class())["fields"])
    agent = agent_class(**{name: value for name, value in AGENT_OPTIONS.items() if name in fields})
    if case == "c51":
        agent = agent.replace(keep_best_episodes=True)
    if is_wrapped:
        env = prl.make("PrisonersDilemma-v0", **WRAPPERS)
    else:
        env = prl.make(ENV_NAMES.get(case, "CliffWalking-v0"))
    episode_log = 1 if is_wrapped else 0
    template = init_state_and_policy.eval_shape(*prepare_run_config(agent, env, episode_log))
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, _ in jax.tree.leaves_with_path(tuple(template))
    ]
    return {"fields": " ".join(sorted(fields)), "paths": " ".join(sorted(paths))}


@pytest.mark.parametrize("case", CASES)
def test_layout_is_unchanged_and_earlier_format_migrates_to_it(case):
    """A new agent adds its entry, and a field may be added. Any other change needs a migration."""
    actual, expected = compute_layout(case), json.loads(LAYOUTS_PATH.read_text())[case]
    fields, paths = set(actual["fields"].split()), actual["paths"].split()
    if saved := FORMAT_2_LAYOUTS.get(case):
        assert sorted(match_paths(saved["paths"].split(), paths).values()) == paths
        assert fields >= set(saved["fields"].split())
    assert paths == expected["paths"].split()
    assert fields >= set(expected["fields"].split())


if __name__ == "__main__":
    layouts = {case: compute_layout(case) for case in CASES}
    LAYOUTS_PATH.write_text(json.dumps(layouts, indent=1) + "\n")
