import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_config_error, use_target_platform
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl.networks.layers import bfloat16
from purejaxrl.networks.torsos import ACTIVATIONS

KEY = jax.random.key(0)


def get_kernel_shapes(torso, observations):
    params = jax.eval_shape(torso.init, KEY, observations)["params"]
    return [array.shape for array in jax.tree.leaves(params) if array.ndim > 1]


def test_mlp_concatenates_observation_arrays():
    observations = {"a": np.float32([1]), "b": np.float32([[[2], [-4]]])}
    layer = {"kernel": np.float32([[1, 0], [1, 1], [0, 1]]), "bias": np.float32([0.5, 0])}
    features = jax.jit(prl.MLP([2], "relu").apply)({"params": {"Dense_0": layer}}, observations)
    assert_allclose(features, [[3.5, 0]])


def test_tanh_derivatives_match_jax():
    points = np.float32([-20, -1, 0, 0.5, 20])

    def compute_derivatives(tanh):
        return jax.jit(jax.vmap(jax.value_and_grad(jax.grad(tanh))))(points)

    assert_allclose(
        compute_derivatives(ACTIVATIONS["tanh"]), compute_derivatives(jnp.tanh), atol=1e-6
    )


@pytest.mark.parametrize(
    ("torso", "expected"),
    [
        (prl.CNN((4,), (8,)), [(3, 3, 1, 4), (7 * 5 * 4 + 2, 8)]),
        (prl.CNN((4, 5), 8, (3, 2), (2, 1)), [(3, 3, 1, 4), (2, 2, 4, 5), (3 * 2 * 5 + 2, 8)]),
        (prl.CNN(4, 8, stride=2, padding="same"), [(3, 3, 1, 4), (5 * 4 * 4 + 2, 8)]),
    ],
)
def test_cnn_concatenates_vectors_after_convolutions(torso, expected):
    observations = {
        "image": np.zeros((1, 9, 7), np.float32),
        "vector": np.zeros((1, 2), np.float32),
    }
    assert get_kernel_shapes(torso, observations) == expected


@pytest.mark.parametrize(
    ("build_torso", "message"),
    [
        (lambda: prl.MLP((64, 0)), "sizes must be an integer >= 1"),
        (lambda: prl.MLP(activation="rellu"), "did you mean 'relu'"),
        (lambda: prl.CNN(channels=(4, 4), stride=(1, 1, 1)), "stride needs one value or one for"),
        (lambda: prl.CNN(padding="full"), "unknown padding 'full'; choose from valid, same"),
        (lambda: get_kernel_shapes(prl.CNN(), np.zeros((1, 4))), r"torso CNN needs an \[H, W\]"),
        (lambda: get_kernel_shapes(prl.CNN(), np.zeros((1, 2, 9))), "kernel_size 3 exceeds"),
    ],
)
def test_torso_rejects_invalid_settings(build_torso, message):
    with assert_config_error(message):
        build_torso()


def test_cnn_learns_catch():
    agent = prl.PPO(torso=prl.CNN((4,), (32,)), num_steps=16, shared_torso=True, learning_rate=5e-3)
    result = prl.train(agent, prl.make("Catch-bsuite"), KEY, 16_000, log_points=10)
    returns = np.asarray(result.metrics["episode_return"])
    assert returns[0] < -0.4 < 0.2 < returns[-1]


parametrize_wide_torsos = pytest.mark.parametrize(
    "torso",
    [prl.MLP((32,)), prl.CNN((32,), (32,)), prl.ResMLP(32, 1), prl.ResNet(32, 1)],
    ids=lambda torso: type(torso).__name__,
)


@parametrize_wide_torsos
def test_bfloat16_torso_has_float32_parameters_and_bfloat16_matmuls(torso):
    bfloat16_torso, images = torso.clone(dtype=jnp.bfloat16), np.ones((2, 4, 4, 4), np.float32)
    assert bfloat16_torso == torso.clone(dtype="BFloat16")
    params = jax.eval_shape(bfloat16_torso.init, KEY, images)
    assert params == jax.eval_shape(torso.init, KEY, images)
    compute_gradient = jax.jit(jax.grad(lambda params: bfloat16_torso.apply(params, images).sum()))
    with use_target_platform("gpu"):
        traced = compute_gradient.trace(params)
    program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    matmuls = [
        line for line in program.splitlines() if "dot_general" in line or "o.convolution" in line
    ]
    assert sum("bf16" in matmul for matmul in matmuls) > len(matmuls) / 2
    with pytest.raises(prl.ConfigError, match="unknown dtype 'float16'"):
        torso.clone(dtype=jnp.float16)


@parametrize_wide_torsos
def test_bfloat16_torso_has_float32_program_without_native_support(torso, monkeypatch):
    monkeypatch.setattr(bfloat16, "is_bfloat16_native", lambda: False)
    images = np.ones((2, 4, 4, 4), np.float32)
    params = jax.eval_shape(torso.init, KEY, images)
    actual, expected = (
        jax.jit(torso.clone(dtype=dtype).apply).lower(params, images).as_text()
        for dtype in ("bfloat16", "float32")
    )
    assert actual == expected
