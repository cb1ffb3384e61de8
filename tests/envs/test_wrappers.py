import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from helpers.probes import BOX_PROBE, PROBE, MaskedProbe, ProbeParams, assert_config_error
from helpers.toy import ToyAgent
from numpy.testing import assert_allclose, assert_array_equal

import purejaxrl as prl

KEY = jax.random.key(0)


@struct.dataclass
class PixelState(environment.EnvState):
    total: jax.Array


def render_frame(time, total, array_module=np):
    """Returns an observation whose pixel differences exceed the range of int8."""
    pixels = array_module.arange(12).reshape(2, 3, 2) * 19 + 150 * time + total
    return {
        "cell": array_module.asarray(time % 5, "int32"),
        "lit": pixels[..., 0] % 4 < 2,
        "rgb": (pixels % 256).astype("uint8"),
        "speed": array_module.asarray([time, total], "float32"),
    }


class PixelEnv(environment.Environment):
    """Sums its actions, gives the sum as reward, and terminates when that reaches 6."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=11)

    def reset_env(self, key, params):
        return render_frame(0, 0, jnp), PixelState(jnp.int32(0), jnp.int32(0))

    def step_env(self, key, state, action, params):
        time, total = state.time + 1, state.total + action
        return render_frame(time, total, jnp), PixelState(time, total), total, total >= 6, {}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Dict({"cell": spaces.Discrete(5)})


PIXEL_ENV = PixelEnv()


@jax.jit
def collect_rollout(env, actions):
    def step(state, inputs):
        key, action = inputs
        return env.step(key, state, action)

    state, view = env.reset(KEY)
    return view, jax.lax.scan(step, state, (jax.random.split(KEY, len(actions)), actions))[1]


def compute_expected_observation(
    frames, frame_difference=False, frame_stack=1, frame_spacing=1, **_
):
    """Returns the wrapped observation, from the frames of all agent steps of the episode."""
    observation = {}
    for name in frames[0]:
        arrays = [frame[name] for frame in frames]
        if frame_difference and name != "cell":
            arrays = [1.0 * b - a for a, b in zip([arrays[0], *arrays], arrays, strict=False)]
        steps = [max(len(arrays) - 1 - back * frame_spacing, 0) for back in range(frame_stack)]
        concatenate = np.dstack if name in ("lit", "rgb") else np.hstack
        observation[name] = (
            concatenate([arrays[i] for i in steps[::-1]]) if steps[1:] else arrays[-1]
        )
    return observation


@pytest.mark.parametrize(
    "settings",
    [
        {"frame_difference": True},
        {"frame_stack": 3, "frame_spacing": 4},
        {"action_repeat": 3, "frame_difference": True, "frame_stack": 2, "sticky_actions": 0},
    ],
)
def test_wrappers_match_reference_across_termination_and_truncation(settings):
    actions = [0] * 12 + [1, 2, 0, 2, 2, 1, 0, 0, 1, 2, 2, 2, 0, 1]
    env = prl.make(PIXEL_ENV, **settings)
    initial_view, time_steps = jax.device_get(collect_rollout(env, np.int32(actions)))
    time, total, frames = 0, 0, [render_frame(0, 0)]
    jax.tree.map(
        assert_array_equal,
        initial_view.observation,
        compute_expected_observation(frames, **settings),
    )
    for index, action in enumerate(actions):
        reward = 0
        for _ in range(settings.get("action_repeat", 1)):
            if total < 6 and time < 11:
                time, total, reward = time + 1, total + action, reward + total + action
        frames.append(render_frame(time, total))
        final, flags = (
            compute_expected_observation(frames, **settings),
            (total >= 6, total < 6 < time - 4),
        )
        if any(flags):
            time, total, frames = 0, 0, [render_frame(0, 0)]
        actual = jax.tree.map(lambda array, index=index: array[index], time_steps)
        assert (actual.reward, actual.terminated, actual.truncated) == (reward, *flags)
        jax.tree.map(assert_array_equal, actual.final_view.observation, final)
        next_observation = compute_expected_observation(frames, **settings)
        jax.tree.map(assert_array_equal, actual.view.observation, next_observation)
    assert time_steps.terminated.any()
    assert time_steps.truncated.argmax() + 1 == env.time_limit == env.max_steps
    stored = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(initial_view.observation)]
    assert stored == [(leaf.shape, leaf.dtype) for leaf in env.observation_space.leaves]


def test_frame_wrappers_keep_compact_dtypes_and_scale_in_encode():
    stacked = prl.make(PIXEL_ENV, frame_stack=4, pixel_scale=255).observation_space
    assert [(leaf.shape, leaf.dtype) for leaf in stacked.leaves] == [
        ((4,), "int32"),
        ((2, 3, 4), bool),
        ((2, 3, 8), "uint8"),
        ((8,), "float32"),
    ]
    differenced = prl.make(PIXEL_ENV, frame_difference=True).observation_space
    assert [leaf.dtype for leaf in differenced.leaves] == ["int32", "int8", "int16", "float32"]
    inputs = stacked.encode(stacked.map(lambda leaf: np.full((1, *leaf.shape), 3, leaf.dtype)))
    assert_allclose(inputs["rgb"], 3 / 255, 1e-6)
    assert_array_equal(inputs["speed"], 3)
    assert_array_equal(inputs["cell"], [[0, 0, 0, 1, 0] * 4])


def test_sticky_actions_repeat_with_probability_within_episode():
    env = prl.make(BOX_PROBE, skill=1.0, length=5, max_steps_in_episode=9, sticky_actions=0.25)
    # Only the second component varies, and the reward identifies the action that was applied.
    actions = np.stack(
        [np.full(4000, 2), np.tile(0.5 - np.arange(5) / 4, 800)], 1, dtype=np.float32
    )
    reward = np.asarray(collect_rollout(env, actions)[1].reward)
    applied_indices = np.round(4 * np.sqrt(np.maximum(0.75 - reward, 0))).reshape(-1, 5)
    is_repeated = applied_indices != np.arange(5)
    assert not is_repeated[:, 0].any()
    assert is_repeated[:, 1:].mean() == pytest.approx(0.25, abs=0.025)
    assert_array_equal(
        applied_indices[:, 1:][is_repeated[:, 1:]], applied_indices[:, :-1][is_repeated[:, 1:]]
    )


class CyclicMaskProbe(MaskedProbe):
    """Action 0 is illegal on every third step from the second on."""

    def reset_env(self, key, params):
        _, state = super().reset_env(key, params)
        return self.get_obs(state := state.replace(cue=jnp.int32(2))), state


CYCLIC_MASK_ENV = prl.make(
    CyclicMaskProbe(), first=1.0, later=1.0, length=99, log_info=["action", "time"]
)


def test_sticky_actions_do_not_repeat_illegal_action():
    env = prl.make(CYCLIC_MASK_ENV, max_steps_in_episode=9, sticky_actions=1)
    # The illegal actions are 2, 0, 1, 2, 0.
    assert_array_equal(
        collect_rollout(env, np.int32([1, 2, 0, 1, 2]))[1].info["action"], [1, 1, 0, 0, 2]
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_action_repeat_stops_at_illegal_action_and_limits_agent_steps(is_terminal):
    env = prl.make(
        CYCLIC_MASK_ENV, max_steps_in_episode=8, action_repeat=3, truncation_is_terminal=is_terminal
    )
    time_steps = jax.device_get(collect_rollout(env, np.int32([0, 2, 0, 1]))[1])
    assert env.time_limit == 3
    assert_array_equal(time_steps.reward, [1, 2, 1, 2])
    assert_array_equal(time_steps.info["time"], [1, 3, 4, 2])
    assert_array_equal(time_steps.terminated, [0, 0, is_terminal, 0])
    assert_array_equal(time_steps.truncated, [0, 0, not is_terminal, 0])
    assert_array_equal(time_steps.final_view.legal_actions.argmin(axis=1), [0, 2, 0, 1])
    assert_array_equal(time_steps.view.legal_actions.argmin(axis=1), [0, 2, 2, 1])


def test_make_keeps_updates_and_removes_wrappers():
    env = prl.make("Catch-bsuite", frame_stack=4, frame_spacing=2, sticky_actions=0.25)
    taller = prl.make(env, rows=6, frame_stack=3)
    assert taller.observation_space.leaves[0].shape == (6, 5, 3)
    assert (taller.frame_spacing, taller.sticky_actions) == (2, 0.25)
    assert jax.tree.structure(prl.make(env, sticky_actions=0)) == jax.tree.structure(env)
    assert prl.make(env, frame_stack=1, sticky_actions=None) == prl.make("Catch-bsuite")
    envs = jax.vmap(lambda probability: prl.make(env, sticky_actions=probability))(
        np.float32([0, 0.5])
    )
    assert_array_equal(envs.sticky_actions, [0, 0.5])


def test_env_parameter_has_priority_over_wrapper_setting():
    @struct.dataclass
    class RepeatParams(ProbeParams):
        action_repeat: int = 1

    env = prl.make(PROBE, RepeatParams(), action_repeat=2)
    assert (env.params.action_repeat, env.time_limit) == (2, 2)


def test_load_restores_wrappers(tmp_path):
    env = prl.make("Pendulum-v1", max_steps_in_episode=6, action_repeat=2, frame_stack=2)
    options = {"sweep": {"env.sticky_actions": [0, 0.5]}, "directory": tmp_path, "episode_log": 4}
    prl.run(ToyAgent(), env, 64, log_points=1, eval_episodes=2, progress=False, **options)
    loaded = prl.load(tmp_path, agent=ToyAgent()).setup(**{"env.sticky_actions": 0.5}).env
    assert jax.tree.structure(loaded) == jax.tree.structure(prl.make(env, sticky_actions=0))
    assert loaded.sticky_actions == 0.5
    with assert_config_error("env.frame_stack was 2 and is now 3"):
        prl.load(tmp_path, env=prl.make(env, frame_stack=3))


def test_check_env_accepts_wrapped_env():
    prl.check_env(prl.make(PROBE, frame_stack=2, action_repeat=2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frame_stack": 0}, "frame_stack must be an integer >= 1"),
        ({"frame_spacing": 4}, "frame_spacing=4 needs a frame_stack"),
        ({"frame_stak": 4}, "did you mean 'frame_stack'"),
        ({"action_repeat": 1.5}, "action_repeat must be an integer"),
        ({"frame_difference": 2}, "frame_difference must be True or False"),
        ({"frame_difference": True}, r"frame_difference needs a Box .* is Discrete\(48\)"),
        ({"pixel_scale": 1 / 255}, "pixel_scale must be a finite number >= 1"),
        ({"pixel_scale": 255}, "pixel_scale needs an .* image"),
        ({"sticky_actions": 1.5}, "sticky_actions must be a number >= 0 and <= 1"),
        ({"sticky_actions": True}, "sticky_actions must be a number"),
    ],
)
def test_make_rejects_invalid_wrapper_settings(settings, message):
    with assert_config_error(message):
        prl.make("CliffWalking-v0", **settings)
