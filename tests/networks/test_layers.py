import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_close, compute_relative_error, use_target_platform

from purejaxrl.networks.layers import bfloat16
from purejaxrl.networks.layers.convolution import Conv, convolve_natively, convolve_patches
from purejaxrl.networks.layers.dense import Dense
from purejaxrl.networks.layers.layer_norm import LayerNorm


def sample_arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(0, 0.5, shape).astype(np.float32) for shape in shapes]


def sample_layer_arrays(input_shape, kernel_shape):
    """Returns inputs, a kernel and a bias, scaled so that the outputs have about unit variance."""
    inputs, kernel, bias = sample_arrays(input_shape, kernel_shape, kernel_shape[-1:])
    return [2 * inputs, 2 * kernel / float(np.sqrt(kernel[..., 0].size)), bias]


def compute_derivatives(layer, arrays, is_second_order=False, weight_name="kernel"):
    """Returns the outputs of `layer`, and derivatives for `arrays`: its inputs, weight and bias."""

    def apply_layer(inputs, weight, bias):
        return layer.apply({"params": {weight_name: weight, "bias": bias}}, inputs)

    def compute_loss(arrays):
        outputs = apply_layer(*arrays)
        return jnp.sin(outputs).sum(), outputs

    def compute_first_order(arrays):
        gradients, outputs = jax.grad(compute_loss, has_aux=True)(arrays)
        return {"outputs": outputs, "gradients": gradients}

    def compute_gradient_penalty(arrays):
        gradients = compute_first_order(arrays)["gradients"]
        return sum(jnp.square(gradient).mean() for gradient in gradients)

    def compute_second_order(arrays):
        return {
            "forward over reverse": jax.jvp(compute_first_order, [arrays], [arrays]),
            "reverse over reverse": jax.grad(compute_gradient_penalty)(arrays),
        }

    return jax.jit(compute_second_order if is_second_order else compute_first_order)(arrays)


@pytest.mark.parametrize(("fan_in", "fan_out"), [(12, 2), (3, 12), (10, 12), (12, 10)], ids=str)
def test_dense_matches_flax_to_second_order(fan_in, fan_out):
    arrays = sample_arrays((5, fan_in), (fan_in, fan_out), (fan_out,))
    actual = compute_derivatives(Dense(fan_out), arrays, is_second_order=True)
    assert_close(actual, compute_derivatives(nn.Dense(fan_out), arrays, is_second_order=True), 1e-4)


@pytest.mark.parametrize("shape", [(32, 256), (35, 260), (528, 16), (528, 40)], ids=str)
def test_large_dense_gradients_match_flax(shape):
    arrays = sample_layer_arrays(shape, (shape[1], 20))
    expected = compute_derivatives(nn.Dense(20), arrays)
    assert_close(compute_derivatives(Dense(20), arrays), expected, 1e-3)


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 1, "VALID"), (3, 2, "VALID"), (2, 1, "SAME"), (3, 2, "SAME"), (1, 3, "VALID")],
)
def test_conv_matches_flax(size, stride, padding):
    arrays = sample_arrays((2, 7, 6, 3), (size, size, 3, 4), (4,))
    actual = compute_derivatives(Conv(4, size, stride, padding), arrays)
    expected = compute_derivatives(nn.Conv(4, (size, size), stride, padding), arrays)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolve_patches_matches_native_convolution(stride):
    @jax.jit
    def convolve_both_ways(*arrays):
        return convolve_patches(*arrays, stride), convolve_natively(*arrays, stride)

    assert_close(*convolve_both_ways(*sample_arrays((2, 7, 6, 3), (3, 3, 3, 4))))


def test_conv_accepts_boolean_inputs():
    params = {"kernel": np.full((2, 2, 1, 1), 0.25, np.float32), "bias": np.zeros(1, np.float32)}
    outputs = jax.jit(Conv(1, 2).apply)({"params": params}, np.eye(2, dtype=bool)[None, ..., None])
    assert outputs.item() == 0.5


@pytest.mark.parametrize("shape", [(5, 12), (2, 3, 3, 4)], ids=str)
def test_layer_norm_matches_flax(shape):
    arrays = sample_arrays(shape, shape[-1:], shape[-1:])
    actual = compute_derivatives(LayerNorm(), arrays, weight_name="scale")
    assert_close(actual, compute_derivatives(nn.LayerNorm(), arrays, weight_name="scale"), 1e-4)


@pytest.mark.parametrize(
    ("layer", "reference", "input_shape", "kernel_shape"),
    [
        (Dense(32, dtype="bfloat16"), nn.Dense(32), (5, 40), (40, 32)),
        (Dense(32, dtype="bfloat16"), nn.Dense(32), (256, 48), (48, 32)),
        (
            Conv(32, dtype="bfloat16"),
            nn.Conv(32, (3, 3), padding="VALID"),
            (2, 4, 4, 4),
            (3, 3, 4, 32),
        ),
    ],
    ids=["dense, few rows", "dense, many rows", "conv"],
)
def test_bfloat16_layer_rounds_only_operands(
    layer, reference, input_shape, kernel_shape, monkeypatch
):
    monkeypatch.setattr(bfloat16, "is_bfloat16_native", lambda: True)
    inputs, kernel, bias = arrays = sample_layer_arrays(input_shape, kernel_shape)
    actual, exact = compute_derivatives(layer, arrays), compute_derivatives(reference, arrays)
    inputs, kernel = (array.astype(jnp.bfloat16).astype(np.float32) for array in (inputs, kernel))
    expected = jax.jit(reference.apply)({"params": {"kernel": kernel, "bias": bias}}, inputs)
    np.testing.assert_allclose(actual["outputs"], expected, atol=1e-5)
    for gradient, exact_gradient in zip(actual["gradients"], exact["gradients"], strict=True):
        assert gradient.dtype == jnp.float32
        assert 0 < compute_relative_error(gradient, exact_gradient) < 0.02


def test_narrow_bfloat16_layer_matches_float32(monkeypatch):
    monkeypatch.setattr(bfloat16, "is_bfloat16_native", lambda: True)
    inputs, kernel, bias = sample_layer_arrays((5, 4), (4, 64))
    actual, expected = (
        jax.jit(Dense(64, dtype=dtype).apply)({"params": {"kernel": kernel, "bias": bias}}, inputs)
        for dtype in ("bfloat16", "float32")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("platform", "cpu_info", "expected"),
    [
        ("cpu", "flags : avx2 avx512f avx512_bf16 clzero", True),
        ("cpu", "flags : avx2 avx512f", False),
        ("cpu", "Features : fp asimd bf16", False),
        ("cpu", None, False),
        ("gpu", None, True),
        ("tpu", "flags : avx2", True),
    ],
)
def test_bfloat16_support_follows_platform_and_cpu_flags(
    platform, cpu_info, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(bfloat16, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    if cpu_info is not None:
        bfloat16.CPU_INFO_PATH.write_text(cpu_info)
    with use_target_platform(platform):
        assert bfloat16.is_bfloat16_native() is expected
