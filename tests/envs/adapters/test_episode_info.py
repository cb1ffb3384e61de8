import jax
import jax.numpy as jnp
import pytest
from gymnax.wrappers import compat, purerl
from helpers import probes

import purejaxrl as prl
from purejaxrl.agents.components.rollout import Actors

KEY = jax.random.key(0)
EPISODE_ENTRIES = "product", "selected", "undefined", "recomputed", "declared"


class EpisodeScoreProbe(probes.Probe):
    """Each entry of its info is 6 on the third step, which is the last."""

    episode_info = ("declared",)

    def step_env(self, key, state, action, params):
        observation, state, reward, done, _ = super().step_env(key, state, action, params)
        score = 2.0 * state.time
        info = {
            "product": (jnp.full(3, score) * done)[1],
            "selected": jax.lax.cond(done, lambda: score, lambda: 0.0),
            "undefined": jnp.where(done, score, jnp.nan),
            "recomputed": jnp.where(state.time >= params.length, score, 0.0),
            "declared": score,
            "step": score,
            "constant": 0.0,
        }
        return observation, state, reward, done, info


@pytest.mark.parametrize("wrap", [lambda env: env, compat.LegacyStepAPIWrapper])
def test_end_of_episode_info_is_averaged_over_episodes(wrap):
    log_info = [*EPISODE_ENTRIES, "step", "constant", "returned_episode_lengths"]
    settings = {"length": 3, "max_steps_in_episode": 9, "frame_stack": 2}
    env = prl.make(wrap(purerl.LogWrapper(EpisodeScoreProbe())), log_info=log_info, **settings)

    def compute_metrics(env):
        actors = Actors.start(env, KEY, 2)
        return actors.play(env, lambda view, key: (jnp.zeros(2, int), None), KEY, 7)[2]

    metrics = jax.jit(compute_metrics)(env)
    for name, expected in {**dict.fromkeys(EPISODE_ENTRIES, 6), log_info[-1]: 3}.items():
        assert (metrics[f"info/{name}"].total, metrics[f"info/{name}"].count) == (4 * expected, 4)
    assert (metrics["info/step"], metrics["info/constant"]) == pytest.approx((26 / 7, 0))


@pytest.mark.parametrize("name", ["PrisonersDilemma-v0", "Hotelling-v0"])
def test_repeated_game_info_is_averaged_over_steps(name):
    assert prl.make(name).episode_info == ()
