import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import spaces
from helpers.probes import assert_config_error
from helpers.toy import ENV, TINY_PPO, ToyAgent, ToyEnv, ToyParams, pause_at, run_toy_agent

import purejaxrl as prl
from purejaxrl.presets import PRESETS

KEY = jax.random.key(0)


class BonusAgent(ToyAgent):
    use_bonus: bool = prl.fields.switch(False)
    bonus: float = prl.fields.coefficient(1.0)
    unread_size: int = prl.fields.size(1)

    def update(self, env, state, batch, key):
        state_with_bonus = state.replace(level=state.level + self.bonus)
        return super().update(env, state_with_bonus if self.use_bonus else state, batch, key)


@pytest.mark.parametrize(
    ("agent", "env_name", "env_settings", "name"),
    [
        (TINY_PPO.replace(kl_target=0.5), "CartPole-v1", {}, "kl_target"),
        (TINY_PPO, "CartPole-v1", {"masscart": 2.0, "total_mass": 1.1}, "env.masscart"),
        (TINY_PPO.replace(state_dependent_std=True), "CartPole-v1", {}, "state_dependent_std"),
        (
            prl.AlphaZero(gate_games=8, opponents=(), torso=prl.ResMLP(8, 0)),
            "othello-4x4",
            {},
            "gate_games",
        ),
        (
            prl.DDPG(target_noise_clip=0.1, torso=prl.MLP(())),
            "Pendulum-v1",
            {},
            "target_noise_clip",
        ),
        (
            prl.DQN(huber_delta=3, loss="squared", torso=prl.MLP(())),
            "CartPole-v1",
            {},
            "huber_delta",
        ),
        (prl.QLearning(temperature=3), "FrozenLake-misc", {}, "temperature"),
    ],
)
def test_train_rejects_changed_setting_without_effect(agent, env_name, env_settings, name):
    env = prl.make(env_name, **env_settings)
    with assert_config_error(f"^{name} has no effect"):
        prl.train(agent, env, KEY, 100_000)


@pytest.mark.parametrize(
    "options",
    [
        {"agent": BonusAgent(bonus=2)},
        {"agent": BonusAgent(), "sweep": {"bonus": [1, 2]}},
        {"agent": BonusAgent(), "sweep": {"unread_size": [1, 2], "rate": [1, 2]}},
    ],
)
def test_run_rejects_setting_without_effect(options):
    with assert_config_error(r"^(bonus|unread_size) has no effect"):
        run_toy_agent(**options)


def test_run_accepts_setting_with_effect_at_one_sweep_point():
    run = run_toy_agent(BonusAgent(bonus=2), sweep={"use_bonus": [False, True]})
    assert run.scores.values.ravel().tolist() == [40, 120]


def test_run_resumes_with_saved_unused_setting(tmp_path):
    run_toy_agent(BonusAgent(bonus=2), directory=tmp_path, callback=pause_at(8), allow_unused=True)
    assert run_toy_agent(BonusAgent(bonus=2), directory=tmp_path).scores.item() == 40


def test_compare_rejects_unused_setting_before_training(tmp_path):
    with assert_config_error("bonus has no effect"):
        prl.compare({"a": ToyAgent(), "b": BonusAgent(bonus=2)}, [ENV], 80, directory=tmp_path)
    assert not list(tmp_path.iterdir())


def test_train_checks_vmapped_setting_but_not_jitted_agent():
    def get_level(agent):
        return prl.train(agent, ENV, KEY, 8).policy.level

    assert jax.eval_shape(get_level, BonusAgent()).shape == ()
    assert jax.eval_shape(lambda bonus: get_level(BonusAgent(bonus=bonus)), 1.0).shape == ()
    with assert_config_error("bonus has no effect"):
        jax.vmap(lambda bonus: get_level(BonusAgent(bonus=bonus)))(jnp.ones(2))


@struct.dataclass
class BoundedParams(ToyParams):
    bound: float = 1.0


class BoundedActionEnv(ToyEnv):
    default_params = BoundedParams()

    def action_space(self, params):
        return spaces.Box(-params.bound, params.bound, (1,))


def test_run_accepts_parameter_that_only_determines_space():
    assert (
        prl.run(ToyAgent(), prl.make(BoundedActionEnv(), bound=3.0), 80, progress=False).scores
        == 12
    )


@struct.dataclass
class ColoredParams(ToyParams):
    color: jax.Array = None


class ColoredEnv(ToyEnv):
    @property
    def default_params(self):
        return ColoredParams(color=jnp.ones(3))


class ReviewingAgent(BonusAgent):
    def review(self, metrics, final):
        assert self.bonus == 2


def test_train_accepts_field_read_on_host_and_default_built_under_jit():
    env = prl.make(ColoredEnv())
    assert jax.eval_shape(lambda: prl.train(ReviewingAgent(bonus=2), env, KEY, 8)).env_steps == 8


def test_run_accepts_unused_preset_value(monkeypatch):
    monkeypatch.setitem(PRESETS, "bonus", {ENV.name: (BonusAgent(use_bonus=True, bonus=2), 80)})
    assert run_toy_agent(BonusAgent(bonus=2)).scores.item() == 40
