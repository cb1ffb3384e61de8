"""The MLP's forward and backward passes on a tile of rows: the only maths written in Triton."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from purejaxrl.kernels import interpreter
from purejaxrl.kernels.launch import TritonFunction, define_function
from purejaxrl.kernels.networks import Perceptron, allows_tf32
from purejaxrl.kernels.parameters import LayerLayout, ParameterLayout
from purejaxrl.kernels.tiles import accumulate
from purejaxrl.kernels.translation import (
    Translator,
    UnsupportedError,
    create_inputs,
    flatten_elements,
    generate_source,
    prefix_unsupported_error,
)
from purejaxrl.kernels.tuning import get_block_size
from purejaxrl.networks.layers import layer_norm

MAX_INPUT_BLOCK_SIZE = 64  # a first layer with more inputs loops over blocks of them
# One instruction instead of fifteen. Its relative error, 2^-11, is that of rounding to TF32.
_TF32_TANH = (
    "tl.inline_asm_elementwise('tanh.approx.f32 $0, $1;', '=f,f', [{}], tl.float32, True, 1)"
)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A dense layer's compile-time constants: its layout, and the padded sizes of its tiles."""

    layout: LayerLayout
    input_block_size: int
    output_block_size: int
    precision: str
    norm_epsilon: float = layer_norm.EPSILON


@dataclasses.dataclass(frozen=True)
class Network:
    """An MLP's compile-time constants.

    Attributes:
        layers: The hidden layers, and then the heads.
        activate: Maps `(preactivation,)` to `((activation,),)`.
        differentiate: Maps `(preactivation, cotangent)` to `((the preactivation's cotangent,),)`.
    """

    layers: tuple[Layer, ...]
    activate: TritonFunction
    differentiate: TritonFunction

    @property
    def depth(self) -> int:
        """The number of layers."""
        return len(self.layers)

    @property
    def output_count(self) -> int:
        """The total number of outputs of the heads."""
        return self.layers[-1].layout.output_count

    @property
    def max_block_size(self) -> int:
        """The width of the widest tile of outputs."""
        return max(layer.output_block_size for layer in self.layers)


def build_network(layout: ParameterLayout, index: int) -> Network:
    """Returns the constants of the MLP at `index`, under `jax_default_matmul_precision`."""
    precision = "tf32" if allows_tf32() else "tf32x3"
    layers = [
        Layer(
            layer, get_block_size(layer.input_count), get_block_size(layer.output_count), precision
        )
        for layer in layout.layers[index]
    ]
    input_block_size = min(layers[0].input_block_size, MAX_INPUT_BLOCK_SIZE)
    layers[0] = dataclasses.replace(layers[0], input_block_size=input_block_size)
    return Network(tuple(layers), *_translate_activation(layout.perceptrons[index]))


def _translate_activation(perceptron: Perceptron) -> list[TritonFunction]:
    def activate(preactivation: Array, cotangent: Array) -> tuple[Array, Array]:
        activation, pull_back = jax.vjp(perceptron.activation, preactivation)
        return activation, pull_back(cotangent)[0]

    approximates_tanh = allows_tf32() and not interpreter.is_enabled()
    translator = Translator({"tanh": _TF32_TANH} if approximates_tanh else {})
    inputs = create_inputs("x", [jax.ShapeDtypeStruct((), jnp.float32)] * 2)

    def translate_for_shape(*shape: int) -> tuple[str, ...]:
        tile = jax.ShapeDtypeStruct(shape, jnp.float32)
        outputs, _ = translator.translate(activate, (tile, tile), inputs, is_elementwise=True)
        return tuple(generate_source("activate", ["x"], [flatten_elements(x)]) for x in outputs)

    with prefix_unsupported_error(f"the activation of {perceptron.torso}"):
        widths = set(perceptron.hidden_sizes) or {1}
        sources, *other_sources = {
            translate_for_shape(row_count, width) for width in widths for row_count in (2, 3)
        }
        if other_sources:
            raise UnsupportedError("the result depends on the shape of the input")
    return [define_function(source) for source in sources]


@triton.constexpr_function
def _get_layer(network: Network, index: int) -> Layer:
    """Returns `network.layers[index]`, which Triton 3.6 cannot pass to a function directly."""
    return network.layers[index]


@triton.jit
def _index_kernel(first_input: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Returns the offsets and the mask of a block of the weight matrix's rows."""
    LAYOUT: tl.constexpr = LAYER.layout
    inputs = first_input + tl.arange(0, LAYER.input_block_size)[:, None]
    outputs = tl.arange(0, LAYER.output_block_size)[None, :]
    offsets = LAYOUT.kernel_offset + inputs * LAYOUT.input_stride + outputs * LAYOUT.output_stride
    return offsets, (inputs < LAYOUT.input_count) & (outputs < LAYOUT.output_count)


@triton.jit
def _load_kernel(params: tl.tensor, first_input: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    offsets, mask = _index_kernel(first_input, LAYER)
    return tl.load(params + offsets, mask, 0.0)


@triton.jit
def _load_vector(pointer: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Loads one value for each output of a layer."""
    outputs = tl.arange(0, LAYER.output_block_size)
    return tl.load(pointer + outputs, outputs < LAYER.layout.output_count, 0.0)


@triton.jit
def _load_layer_norm(params: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Returns the `(scale, bias)` of a layer's normalisation, or `()` if it has none."""
    norm = ()
    if LAYER.layout.has_layer_norm:
        norm += (_load_vector(params + LAYER.layout.norm_scale_offset, LAYER),)
        norm += (_load_vector(params + LAYER.layout.norm_bias_offset, LAYER),)
    return norm


@triton.jit
def _load_features(
    features: tl.tensor, rows: tl.tensor, first_input: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    inputs = first_input + tl.arange(0, LAYER.input_block_size)[None, :]
    pointers = features + rows.to(tl.int64)[:, None] * LAYER.layout.input_count + inputs
    return tl.load(pointers, inputs < LAYER.layout.input_count, 0.0)


@triton.jit
def _zero_padding(tile: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    """Zeroes the padding columns of `tile`, since an activation need not be finite at zero."""
    if LAYER.layout.output_count < LAYER.output_block_size:
        outputs = tl.arange(0, LAYER.output_block_size)[None, :]
        tile = tl.where(outputs < LAYER.layout.output_count, tile, 0.0)
    return tile


@triton.jit
def _standardize_rows(tile: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Returns `tile` with zero mean and unit variance in each row, and the `[rows, 1]` factors."""
    WEIGHT: tl.constexpr = 1 / LAYER.layout.output_count
    centered = _zero_padding(tile - tl.sum(tile, 1)[:, None] * WEIGHT, LAYER)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) * WEIGHT + LAYER.norm_epsilon)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def _normalize(tile: tl.tensor, norm: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    """Applies the layer normalisation that `_load_layer_norm` returned as `norm`, if any."""
    if LAYER.layout.has_layer_norm:
        tile = _standardize_rows(tile, LAYER)[0] * norm[0][None, :] + norm[1][None, :]
    return tile


@triton.jit
def _load_and_normalize(params: tl.tensor, tile: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return _normalize(tile, _load_layer_norm(params, LAYER), LAYER)


@triton.jit
def _activate(preactivation: tl.tensor, INDEX: tl.constexpr, NETWORK: tl.constexpr) -> tl.tensor:
    return _zero_padding(NETWORK.activate((preactivation,))[0][0], _get_layer(NETWORK, INDEX))


@triton.jit
def _load_layer(params: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    return _load_kernel(params, 0, LAYER), _load_vector(params + LAYER.layout.bias_offset, LAYER)


@triton.jit
def _apply_layer(inputs: tl.tensor, layer: tl.tuple, LAYER: tl.constexpr) -> tl.tensor:
    kernel, bias = layer
    return tl.dot(inputs, kernel, input_precision=LAYER.precision) + bias[None, :]


@triton.jit
def load_layers(params: tl.tensor, NETWORK: tl.constexpr) -> tl.tuple:
    """Returns every layer's weights and normalisation, if the network's inputs fit in one block."""
    layers, norms = (), ()
    for i in tl.static_range(tl.constexpr(NETWORK.depth)):
        layers += (_load_layer(params, _get_layer(NETWORK, i)),)
        norms += (_load_layer_norm(params, _get_layer(NETWORK, i)),)
    return layers, norms


@triton.jit
def apply_layers(features: tl.tensor, weights: tl.tuple, NETWORK: tl.constexpr) -> tl.tensor:
    """Returns the heads' outputs for a tile of `features`, given the result of `load_layers`."""
    layers, norms = weights
    tile = _apply_layer(features, layers[0], _get_layer(NETWORK, 0))
    for i in tl.static_range(1, tl.constexpr(NETWORK.depth)):
        tile = _normalize(tile, norms[i - 1], _get_layer(NETWORK, i - 1))
        tile = _apply_layer(_activate(tile, i - 1, NETWORK), layers[i], _get_layer(NETWORK, i))
    return tile


@triton.jit
def run_forward_pass(
    params: tl.tensor, features: tl.tensor, rows: tl.tensor, NETWORK: tl.constexpr
) -> tl.tuple:
    """Returns every layer's output, before normalisation and activation, for `rows` of `features`.

    It loads one layer at a time, so its shared memory does not grow with the depth.
    """
    LAYER: tl.constexpr = NETWORK.layers[0]
    bias = _load_vector(params + LAYER.layout.bias_offset, LAYER)
    total = tl.broadcast_to(bias[None, :], [rows.shape[0], LAYER.output_block_size])
    for start in range(0, LAYER.layout.input_count, LAYER.input_block_size):
        block = _load_features(features, rows, start, LAYER)
        kernel = _load_kernel(params, start, LAYER)
        total = tl.dot(block, kernel, total, input_precision=LAYER.precision)
    preactivations = (total,)
    for i in tl.static_range(1, tl.constexpr(NETWORK.depth)):
        layer = _load_layer(params, _get_layer(NETWORK, i))
        normalized = _load_and_normalize(params, preactivations[i - 1], _get_layer(NETWORK, i - 1))
        inputs = _activate(normalized, i - 1, NETWORK)
        preactivations += (_apply_layer(inputs, layer, _get_layer(NETWORK, i)),)
    return preactivations


@triton.jit
def _accumulate_kernel_gradient(
    gradients: tl.tensor,
    inputs: tl.tensor,
    cotangent: tl.tensor,
    first_input: tl.tensor,
    is_first: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    offsets, mask = _index_kernel(first_input, LAYER)
    # Tensor cores are fastest with the longer side of the result first.
    if LAYER.input_block_size >= LAYER.output_block_size:
        gradient = tl.dot(tl.trans(inputs), cotangent, input_precision=LAYER.precision)
    else:
        gradient = tl.trans(tl.dot(tl.trans(cotangent), inputs, input_precision=LAYER.precision))
    accumulate(gradients + offsets, gradient, mask, is_first)


@triton.jit
def _accumulate_column_sums(
    pointer: tl.tensor, tile: tl.tensor, is_first: tl.tensor, LAYER: tl.constexpr
) -> None:
    outputs = tl.arange(0, LAYER.output_block_size)
    accumulate(pointer + outputs, tl.sum(tile, 0), outputs < LAYER.layout.output_count, is_first)


@triton.jit
def _accumulate_bias_gradient(
    gradients: tl.tensor, cotangent: tl.tensor, is_first: tl.tensor, LAYER: tl.constexpr
) -> None:
    _accumulate_column_sums(gradients + LAYER.layout.bias_offset, cotangent, is_first, LAYER)


@triton.jit
def _differentiate_layer_norm(
    params: tl.tensor,
    gradients: tl.tensor,
    tile: tl.tensor,
    cotangent: tl.tensor,
    is_first: tl.tensor,
    LAYER: tl.constexpr,
) -> tl.tensor:
    """Accumulates the gradients of any normalisation of `tile`, and returns its cotangent."""
    LAYOUT: tl.constexpr = LAYER.layout
    if LAYOUT.has_layer_norm:
        standardized, inverse_std = _standardize_rows(tile, LAYER)
        _accumulate_column_sums(gradients + LAYOUT.norm_bias_offset, cotangent, is_first, LAYER)
        _accumulate_column_sums(
            gradients + LAYOUT.norm_scale_offset, cotangent * standardized, is_first, LAYER
        )
        cotangent *= _load_vector(params + LAYOUT.norm_scale_offset, LAYER)[None, :]
        mean_term = tl.sum(cotangent, 1)[:, None]
        variance_term = standardized * tl.sum(cotangent * standardized, 1)[:, None]
        cotangent -= (mean_term + variance_term) * (1 / LAYOUT.output_count)
        cotangent = _zero_padding(cotangent * inverse_std, LAYER)
    return cotangent


@triton.jit
def run_backward_pass(
    params: tl.tensor,
    gradients: tl.tensor,
    features: tl.tensor,
    rows: tl.tensor,
    preactivations: tl.tuple,
    output_cotangent: tl.tensor,
    is_first: tl.tensor,
    NETWORK: tl.constexpr,
) -> None:
    """Adds a tile's gradient to `gradients`, or overwrites them if `is_first`."""
    cotangent = output_cotangent
    for i in tl.static_range(tl.constexpr(NETWORK.depth - 1), 0, -1):
        normalized = _load_and_normalize(params, preactivations[i - 1], _get_layer(NETWORK, i - 1))
        inputs = _activate(normalized, i - 1, NETWORK)
        _accumulate_kernel_gradient(
            gradients, inputs, cotangent, 0, is_first, _get_layer(NETWORK, i)
        )
        _accumulate_bias_gradient(gradients, cotangent, is_first, _get_layer(NETWORK, i))
        kernel = _load_kernel(params, 0, _get_layer(NETWORK, i))
        cotangent = tl.dot(cotangent, tl.trans(kernel), input_precision=NETWORK.layers[i].precision)
        cotangent = NETWORK.differentiate((normalized, cotangent))[0][0]
        cotangent = _zero_padding(cotangent, _get_layer(NETWORK, i - 1))
        cotangent = _differentiate_layer_norm(
            params,
            gradients,
            preactivations[i - 1],
            cotangent,
            is_first,
            _get_layer(NETWORK, i - 1),
        )
    LAYER: tl.constexpr = NETWORK.layers[0]
    _accumulate_bias_gradient(gradients, cotangent, is_first, LAYER)
    for start in range(0, LAYER.layout.input_count, LAYER.input_block_size):
        block = _load_features(features, rows, start, LAYER)
        _accumulate_kernel_gradient(gradients, block, cotangent, start, is_first, LAYER)
