"""Users' agents: the subclasses in docs/extending.md, copied files and plain fields."""

import dataclasses
import importlib.util
import inspect
import re
import shutil
import sys
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import ClassVar, Literal

import docstring_parser
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import probes
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl.agents import AGENTS

KEY = jax.random.key(0)
PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
EXAMPLES = {
    re.search(r"class (\w+)", code)[1]: code
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
}
SMALL = {"num_envs": 16, "num_steps": 8, "torso": prl.MLP((8,)), "learning_rate": 1e-2}
SMALL_PPO = SMALL | {"num_epochs": 1, "num_minibatches": 2}
SMALL_REPLAY = SMALL | {"buffer_size": 512, "batch_size": 32, "learning_starts": 0}
SIGNATURES = {
    "build_network": ["env"],
    "init_params": ["env", "key"],
    "build_policy": ["env", "state", "params"],
    "compute_targets": ["env", "state", "batch"],
    "compute_loss": ["env", "state", "inputs"],
    "compute_critic_loss": ["env", "state", "inputs"],
    "compute_actor_loss": ["env", "state", "inputs"],
}
# Fields that mean something else in one agent, under the name that its paper or users expect.
HOMONYMS = {
    (prl.SAC, "temperature"),
    (prl.QLearning, "learning_rate"),
    (prl.AlphaZero, "buffer_size"),
    (prl.AlphaZero, "value_coef"),
}


def load_example(name):
    namespace = {"__name__": __name__}
    exec(EXAMPLES[name], namespace)
    return namespace[name]


def train_agent(agent, env, iteration_count):
    return prl.train(agent, env, KEY, iteration_count * agent.steps_per_iteration, log_points=10)


def make_env(agent_type):
    if agent_type.plays_games:
        return prl.make("othello-4x4")
    if hasattr(agent_type, "compute_critic_loss"):
        return probes.BOX_CHOICE
    return prl.make("CliffWalking-v0") if agent_type is prl.QLearning else probes.DISCRETE_CHOICE


def trace_step(agent, env):
    agent = agent.validate(env)
    return jax.jit(lambda state: agent.step(env, state)).trace(jax.eval_shape(agent.init, env, KEY))


def import_copy(agent_type, directory, monkeypatch):
    path = shutil.copy(inspect.getfile(agent_type), directory / "my_agent.py")
    spec = importlib.util.spec_from_file_location("my_agent", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "my_agent", module)
    spec.loader.exec_module(module)
    return getattr(module, agent_type.__name__)


@pytest.mark.parametrize(
    ("name", "max_line_count"), [("AuxiliaryPPO", 25), ("RNDPPO", 40), ("MunchausenDQN", 15)]
)
def test_example_is_short_and_uses_public_api(name, max_line_count):
    assert len(EXAMPLES[name].splitlines()) <= max_line_count
    assert not re.findall(r"from purejaxrl|import purejaxrl\.|\._", EXAMPLES[name])


def test_auxiliary_head_learns_and_trains_torso():
    # Only the auxiliary loss can reach the actor's torso.
    no_policy_loss = {"policy_loss": lambda terms: 0 * terms.kl, "entropy_coef": 0}
    agent, env = load_example("AuxiliaryPPO")(**SMALL_PPO, **no_policy_loss), probes.OBSERVED_REWARD
    initial, result = (
        train_agent(agent.replace(reward_coef=0.0), env, 100),
        train_agent(agent, env, 100),
    )
    assert initial.metrics["reward_loss"][-1] > 0.5
    assert result.metrics["reward_loss"][-1] < 1e-3
    torsos = result.state.params["torso"], initial.state.params["torso"]
    assert probes.compute_relative_error(*torsos) > 0.05


def test_rnd_trains_predictor_and_adds_novelty_to_reward():
    agent, env = (
        load_example("RNDPPO")(**SMALL_PPO, intrinsic_coef=10, normalize_rewards=True),
        probes.CONSTANT_REWARD,
    )
    initial = train_agent(agent.replace(learning_rate=0), env, 100)
    result = train_agent(agent, env, 100)
    assert result.metrics["novelty"][-1] < 0.01 * initial.metrics["novelty"][-1]
    probes.assert_close(result.state.params["fixed"], initial.state.params["fixed"], 0)

    views = prl.View(np.array([probes.make_observation(sign, True) for sign in (-1, 1)]), None)
    novelty = np.asarray(agent.compute_novelty(env, initial.state.params, views))
    assert novelty.min() > 0.01
    assert_allclose(initial.state.reward_scaler.moments.mean, 1 + 10 * novelty.mean(), rtol=0.02)


@pytest.mark.shipped
def test_munchausen_update_matches_reference():
    agent, env = load_example("MunchausenDQN")(**SMALL_REPLAY, gamma=0.9), probes.MASKED
    batch = probes.make_masked_batch(4, 8)

    @jax.jit
    def update_once():
        state = agent.init(env, KEY)
        state = state.replace(target_params=agent.init_params(env, jax.random.key(1)))
        online, target = (
            agent.build_policy(env, state, x) for x in (state.params, state.target_params)
        )
        pairs = (online, batch.view), (target, batch.view), (target, batch.final_view)
        q_values = [jax.vmap(policy.compute_q_values)(views) for policy, views in pairs]
        return agent.update(env, state, batch, KEY)[1]["loss"].total, q_values

    loss, (online, target, next_target) = jax.tree.map(np.float64, update_once())

    def take_actions(values):
        return np.take_along_axis(values, batch.action[..., None], axis=-1)[..., 0]

    # Equation 2 of Vieillard et al. (2020), summed over the legal actions.
    log_policy, next_log_policy = (
        scipy.special.log_softmax(x / 0.03, -1) for x in (target, next_target)
    )
    is_legal = batch.final_view.legal_actions
    soft_values = np.where(is_legal, next_target, 0) - 0.03 * np.where(is_legal, next_log_policy, 0)
    next_value = np.sum(np.exp(next_log_policy) * soft_values, axis=-1)
    bonus = 0.9 * np.clip(0.03 * take_actions(log_policy), -1, 0)
    expected = batch.reward + bonus + 0.9 * ~batch.terminated * next_value
    assert_allclose(loss, np.mean((take_actions(online) - expected) ** 2) / 2, rtol=1e-5)


def test_added_params_train_with_critic_loss():
    class OffsetTD3(prl.TD3):
        def init_params(self, env, key):
            return super().init_params(env, key) | {"offset": jnp.float32(0)}

        def compute_critic_loss(self, env, state, inputs):
            losses, _ = super().compute_critic_loss(env, state, inputs)
            return losses + (inputs.params["offset"] - 1) ** 2, {}

    agent = OffsetTD3(**SMALL_REPLAY, num_critics=1, critic_learning_rate=0.05, prioritized=True)
    assert_allclose(train_agent(agent, probes.BOX_CHOICE, 200).state.params["offset"], 1, atol=0.01)


@pytest.mark.parametrize(
    "agent_type", [x for x in AGENTS.values() if x not in (prl.QLearning, prl.DDPG)]
)
def test_copied_file_traces_with_loss_override(agent_type, tmp_path, monkeypatch):
    env, agent_type = make_env(agent_type), import_copy(agent_type, tmp_path, monkeypatch)
    assert agent_type.__module__ == "my_agent"
    name = "compute_loss" if hasattr(agent_type, "compute_loss") else "compute_actor_loss"

    def compute_loss(self, env, state, inputs):
        losses, metrics = getattr(agent_type, name)(self, env, state, inputs)
        arrays = [inputs.outputs.features]
        if not self.plays_games:
            arrays += [inputs.batch.reward, inputs.batch.final_view.observation]
        assert {len(array) for array in arrays} == {len(losses)}
        assert inputs.params.keys() == state.params.keys()
        return losses, metrics | {"per_example": losses > 0, "scalar": state.progress}

    settings = {"opponents": ()} if agent_type.plays_games else {}
    agent = type("Subclass", (agent_type,), {name: compute_loss})(**settings)
    _, metrics = trace_step(agent, env).out_info
    assert {x.shape for x in jax.tree.leaves([metrics["per_example"], metrics["scalar"]])} == {()}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda losses: losses, r"must return \(losses, metrics\)"),
        (lambda losses: (losses.mean(), {}), r"one loss per example.*got shape \(\)"),
        (lambda losses: (losses[:, None], {}), r"one loss per example.*, 1\)"),
        (lambda losses: (losses, {"a": {"b": losses}}), "flat dict"),
    ],
)
def test_invalid_loss_result_raises_before_compilation(result, message):
    class InvalidDQN(prl.DQN):
        def compute_loss(self, env, state, inputs):
            return result(super().compute_loss(env, state, inputs)[0])

    with probes.assert_config_error(message):
        train_agent(InvalidDQN(**SMALL_REPLAY), probes.DISCRETE_CHOICE, 1)


def test_copied_file_runs_and_loads(tmp_path, monkeypatch):
    agent, env = import_copy(prl.QLearning, tmp_path, monkeypatch)(), make_env(prl.QLearning)
    run = prl.run(agent, env, 200_000, directory=tmp_path / "run", progress=False)
    assert_array_equal(run.scores, -13)
    assert_array_equal(prl.load(tmp_path / "run", agent=agent).policy().table, run.policy().table)


@pytest.mark.parametrize("agent_type", AGENTS.values())
def test_agent_derives_from_agent_with_common_signatures(agent_type):
    assert agent_type.__bases__ == ((prl.TD3,) if agent_type is prl.DDPG else (prl.Agent,))
    signatures = {
        name: list(inspect.signature(getattr(agent_type, name)).parameters)[1:]
        for name in SIGNATURES
        if hasattr(agent_type, name)
    }
    assert signatures.items() <= SIGNATURES.items()
    assert "compute_targets" in signatures


def test_field_has_same_kind_range_and_meaning_in_every_agent():
    declarations = {}
    for agent_type in set(AGENTS.values()) - {prl.DDPG}:
        attributes = docstring_parser.parse(agent_type.__doc__).params
        meanings = {attribute.arg_name: attribute.description for attribute in attributes}
        assert list(meanings) == [field.name for field in dataclasses.fields(agent_type)]
        for field in dataclasses.fields(agent_type):
            if (agent_type, field.name) not in HOMONYMS:
                declaration = field.type, repr(dict(field.metadata)), meanings[field.name]
                assert declarations.setdefault(field.name, declaration) == declaration, agent_type
    assert len(declarations) > 80


class PlainFieldsPPO(prl.PPO):
    depth: int = 2
    use_bias: bool = True
    mode: str = "mean"
    limit: int | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    sizes: tuple[int, ...] = (4, 4)
    status: HTTPStatus = HTTPStatus.OK
    head: nn.Module = nn.Dense(1)
    activation: Callable = nn.relu
    weights: tuple[float, ...] = (1, 2)
    scale: float = 1
    gamma: float = 0.5
    constant: ClassVar[int] = 7


def test_plain_defaults_are_static_unless_float():
    def list_leaf_names(agent):
        return {path[0].name for path, _ in jax.tree.leaves_with_path(agent)}

    assert list_leaf_names(PlainFieldsPPO(limit=2)) == list_leaf_names(prl.PPO()) | {
        "scale",
        "weights",
    }
    assert PlainFieldsPPO.constant == 7
    agent = PlainFieldsPPO(depth=5e0, sizes=[8]).validate(probes.CONSTANT_REWARD)
    assert (type(agent.scale), agent.sizes, agent.activation) == (float, (8,), nn.relu)
    assert jax.jit(lambda x: jnp.zeros(x.depth if x.use_bias else 0)).eval_shape(agent).shape == (
        5,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"depth": 2.5}, "depth must be an integer, got 2.5"),
        ({"use_bias": "no"}, "use_bias must be True or False"),
        ({"scale": "1"}, "scale must be a number, got '1'"),
        ({"scale": np.nan}, "scale must be a number, got nan"),
        ({"gamma": 2}, "gamma must be a number >= 0 and <= 1, got 2"),
    ],
)
def test_plain_field_rejects_invalid_value(settings, message):
    with probes.assert_config_error(message):
        PlainFieldsPPO(**settings).validate(probes.CONSTANT_REWARD)


def test_unannotated_default_of_inherited_field_raises():
    with probes.assert_config_error("Subclass.gamma needs a type annotation"):
        type("Subclass", (prl.PPO,), {"gamma": 0.5})


def test_policy_override_applies_to_rollouts():
    class ConstantEpsilonDQN(prl.DQN):
        def policy(self, env, state):
            return super().policy(env, state).replace(epsilon=jnp.float32(0.25))

    agent, env = ConstantEpsilonDQN(**SMALL_REPLAY), probes.DISCRETE_CHOICE
    assert jax.jit(lambda: agent.collect(env, agent.init(env, KEY), KEY)[2]["epsilon"])() == 0.25


@pytest.mark.parametrize(
    ("agent", "method_name", "metrics", "message"),
    [
        (prl.PPO(max_kl=0.1), "compute_loss", {}, "max_kl needs .* 'kl'"),
        (prl.SAC(), "compute_actor_loss", {}, "learn_temperature needs .* 'entropy'"),
        (prl.DQN(), "compute_loss", {"td_error": 1.0}, r"td_error must have shape \(128,\)"),
    ],
)
def test_missing_required_metric_raises(agent, method_name, metrics, message, monkeypatch):
    monkeypatch.setattr(type(agent), method_name, lambda *args: (args[-1].batch.reward, metrics))
    with probes.assert_config_error(message):
        trace_step(agent, make_env(type(agent)))


def test_coefficient_rejects_phrase_as_bound():
    with probes.assert_config_error("bounds are numbers.*'above 0'"):
        prl.fields.coefficient(0.3, "above 0")
