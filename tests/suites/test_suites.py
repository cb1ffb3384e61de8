"""Tests against Brax, Playground and Craftax. `make test-suites` installs them."""

import brax.envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mujoco_playground import dm_control_suite
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl
from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.envs.spaces import sample_random_action
from purejaxrl.training import plan_iterations

KEY = jax.random.key(0)


def collect_rollout(env, step_count, env_count=4):
    """Returns the `[T, B]` input states, keys, actions and time steps of a random policy."""

    def step(state, key):
        action = sample_random_action(env.action_space, jax.random.fold_in(key, 7))
        next_state, time_step = env.step(key, state, action)
        return next_state, (state.env_state, key, action, time_step)

    def run_episode(keys):
        return jax.lax.scan(step, env.reset(keys[0])[0], keys[1:])[1]

    return jax.jit(jax.vmap(run_episode, out_axes=1))(
        jax.random.split(KEY, (env_count, step_count + 1))
    )


def index_tree(tree, index):
    return jax.tree.map(lambda array: array[index], tree)


def are_distinct(observations):
    return len(np.unique(np.asarray(observations), axis=0)) == len(observations)


@pytest.mark.parametrize("name", ["Brax/inverted_pendulum", "playground/pendulumswingup"])
def test_mujoco_adapter_resets_keeps_final_observation_and_truncates(name):
    assert prl.make(name).time_limit == 1000
    env = prl.make(name, max_steps_in_episode=2)
    states, _, actions, steps = collect_rollout(env, 4)
    expected = jax.jit(jax.vmap(env.simulator.task.step))(index_tree(states, 1), actions[1])
    assert_allclose(steps.final_view.observation[1], expected.obs, rtol=1e-4, atol=1e-5)
    assert_allclose(steps.reward[1], expected.reward, rtol=1e-4)
    assert_array_equal(steps.ended, np.tile([[False], [True]], (2, 4)))
    assert_array_equal(steps.terminated[1], expected.done)
    assert steps.truncated.any()
    assert are_distinct(np.concatenate([states.obs[0], states.obs[2], steps.view.observation[3]]))
    assert_array_equal(steps.view.observation[1], states.obs[2])


def test_brax_run_learns_resumes_and_loads(tmp_path):
    env = prl.make("brax/inverted_pendulum", backend="spring", max_steps_in_episode=50)
    agent = prl.PPO(num_envs=32, num_steps=32, torso=prl.MLP((16,)), normalize_observations=True)
    options = {"directory": tmp_path, "log_points": 4, "progress": False, "eval_episodes": 0}
    prl.run(agent, env, 20_480, callback=lambda _: True, **options)
    prl.run(agent, env, 20_480, **options)
    run = prl.load(tmp_path)
    lengths = run.metrics["episode_length"].sel(seed=0).values
    assert lengths[0] < 25 < lengths[-1]  # so the pole's falls are terminations
    assert run.setup().env.simulator.task.backend == "spring"
    assert run.policy().act(jnp.zeros(4))[0].shape == (1,)


def test_brax_preset_plans_iterations():
    preset = prl.preset("ppo", "brax/inverted_pendulum")
    assert plan_iterations(*preset, log_points=10)[1].size == 10


def test_make_accepts_unwrapped_brax_env_and_rejects_wrapped():
    assert prl.make(brax.envs.get_environment("fast")).time_limit == 1000
    with pytest.raises(prl.ConfigError, match="without wrappers"):
        prl.make(brax.envs.create("fast"))
    with pytest.raises(prl.ConfigError, match="did you mean 'brax/hopper'"):
        prl.make("brax/hoper")


def test_playground_task_applies_action_repeat_at_highest_precision():
    overrides = {"impl": "jax", "action_repeat": 4}
    env = prl.make(dm_control_suite.load("PendulumSwingup", config_overrides=overrides))
    assert (env.action_repeat, env.time_limit) == (4, 250)
    traced = jax.make_jaxpr(lambda: env.step(KEY, env.reset(KEY)[0], jnp.zeros(1)))()
    precisions = {
        equation.params["precision"]
        for equation in iterate_equations(traced.jaxpr)
        if equation.primitive.name == "dot_general"
    }
    assert precisions == {(jax.lax.Precision.HIGHEST,) * 2}


def test_playground_warp_engine_raises():
    task = dm_control_suite.load("PendulumSwingup", config_overrides={"impl": "warp"})
    with pytest.raises(prl.ConfigError, match="Warp engine"):
        prl.make(task)


def test_craftax_achievements_are_episode_info():
    names = "Achievements/collect_wood", "score"
    assert prl.make("craftax/classic-symbolic", log_info=[*names, "discount"]).episode_info == names


def test_craftax_generates_world_per_episode_and_separates_termination_from_truncation():
    env = prl.make("craftax/classic-symbolic", max_steps_in_episode=2, day_length=100)
    states, keys, actions, steps = collect_rollout(env, 4)
    task = env.simulator.task
    params = task.default_params.replace(max_timesteps=2, day_length=100)
    reference_step = jax.jit(jax.vmap(lambda key, *rest: task.step(key, *rest, params)))
    observation, _, reward, done, _ = reference_step(keys[1], index_tree(states, 1), actions[1])
    assert_allclose(steps.final_view.observation[1], observation, atol=1e-6)
    assert_allclose(steps.reward[1], reward)
    assert done.all() & steps.truncated[1].all() & ~steps.terminated.any()
    assert are_distinct(np.concatenate([states.map[0], states.map[2]]))
    assert_array_equal(states.timestep[:, 0], [0, 1, 0, 1])

    terminal_state = index_tree(index_tree(states, 0), 0).replace(player_health=jnp.int32(-5))
    assert jax.jit(env.simulator.step_task)(KEY, terminal_state, 0, env.params).done
