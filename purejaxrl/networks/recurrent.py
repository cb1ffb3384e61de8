"""Recurrent layers, which go between a torso and its heads."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxrl._jax.compilation import prevent_cpu_fusion
from purejaxrl.networks.layers.dense import Dense
from purejaxrl.networks.layers.orthogonal import orthogonal
from purejaxrl.networks.torsos import set_frozen_fields
from purejaxrl.type_aliases import RecurrentState
from purejaxrl.validation import validate_int

# A hidden state. In `LSTM` and `GRU` each array is `[B, size]`, and the first is also the output.
Carry = tuple[Array, ...]
# Maps the input projection, the hidden state's projection and the carry to the next carry.
type Cell = Callable[[Array, Array, Carry], Carry]


class Recurrent(nn.Module):
    """The base class of recurrent layers, which agents take as `memory=`.

    A subclass implements `__call__`. Its hidden state is a tuple of `parts` arrays of shape
    `[B, size]`, where the class attribute `parts` is the state's array count: 1 for a GRU, 2 for an
    LSTM. For any other initial hidden state, override `blank`.

    Attributes:
        size: The number of hidden units.

    Raises:
        ConfigError: If `size` is not a positive integer.
    """

    size: int = 64
    parts = 1

    def __post_init__(self) -> None:
        set_frozen_fields(self, size=validate_int("memory's size", self.size))
        super().__post_init__()

    @nn.nowrap
    def blank(self, *batch_shape: int) -> Carry:
        """Returns the initial hidden state, as flax's `initialize_carry` does.

        Args:
            *batch_shape: The leading axes of every array.

        Returns:
            `parts` arrays of zeros, of shape `[*batch_shape, size]`. An override may return arrays
            of any shape that begins with `batch_shape`.
        """
        return (jnp.zeros((*batch_shape, self.size), jnp.float32),) * self.parts

    def __call__(self, features: Array, carry: Carry, ended: Array) -> tuple[Array, Carry]:
        """Unrolls the layer over `T` steps of `B` environments.

        Args:
            features: The `[T * B, F]` inputs, in time-major order.
            carry: The hidden state before the first step, with leading axis `B`.
            ended: `bool[T, B]`, true for each step that ended an episode. The next step must start
                from the initial hidden state, `blank`.

        Returns:
            The `[T * B, size]` outputs, and the hidden state after the last step. That state is not
            reset, even where `ended[-1]` is true.
        """
        raise NotImplementedError

    @nn.nowrap
    def _unroll(
        self,
        cell: Cell,
        gate_count: int,
        features: Array,
        carry: Carry,
        ended: Array,
        use_bias: bool,
    ) -> tuple[Array, Carry]:
        # The input projection of all steps is one matrix multiplication, outside the loop.
        inputs = Dense(gate_count * self.size, name="input")(features).reshape(*ended.shape, -1)
        shape = self.size, gate_count * self.size
        kernel, bias = self.param("kernel", orthogonal(), shape, jnp.float32), None
        if use_bias:
            bias = self.param("bias", nn.initializers.zeros, shape[1:], jnp.float32)
        should_reset = jnp.roll(ended, 1, axis=0).at[0].set(False)
        carry, outputs = _scan_cell(cell, kernel, bias, inputs, carry, should_reset)
        return outputs.reshape(-1, self.size), carry


class LSTM(Recurrent):
    """Long short-term memory, with the equations of `flax.linen.LSTMCell`.

    Its hidden state is two `[B, size]` arrays: the output and the cell state. See Hochreiter and
    Schmidhuber (1997), https://doi.org/10.1162/neco.1997.9.8.1735.

    Attributes:
        size: The number of hidden units.
    """

    parts = 2

    @nn.compact
    def __call__(self, features: Array, carry: Carry, ended: Array) -> tuple[Array, Carry]:
        """Unrolls the LSTM over `T` steps of `B` environments.

        Args:
            features: The `[T * B, F]` inputs, in time-major order.
            carry: The `[B, size]` output and cell state before the first step.
            ended: `bool[T, B]`, true for each step after which the hidden state is reset.

        Returns:
            The `[T * B, size]` outputs, and the last step's hidden state before any reset.
        """
        return self._unroll(_apply_lstm_cell, 4, features, carry, ended, use_bias=False)


class GRU(Recurrent):
    """A gated recurrent unit, with the equations of `flax.linen.GRUCell`.

    Its hidden state is one `[B, size]` array. See Cho et al. (2014),
    https://arxiv.org/abs/1406.1078.

    Attributes:
        size: The number of hidden units.
    """

    @nn.compact
    def __call__(self, features: Array, carry: Carry, ended: Array) -> tuple[Array, Carry]:
        """Unrolls the GRU over `T` steps of `B` environments.

        Args:
            features: The `[T * B, F]` inputs, in time-major order.
            carry: A tuple of the `[B, size]` hidden state before the first step.
            ended: `bool[T, B]`, true for each step after which the hidden state is reset.

        Returns:
            The `[T * B, size]` outputs, and the last step's hidden state before any reset.
        """
        return self._unroll(_apply_gru_cell, 3, features, carry, ended, use_bias=True)


def apply_recurrent_layer(
    layer: Recurrent | None, features: Array, carry: RecurrentState, ended: Array | None
) -> tuple[Array, RecurrentState]:
    """Returns the outputs and the next hidden state of `layer`, or `features` and None without one.

    If `ended` is None, `features` is a single step. `carry` may have a row for each of the `T * B`
    steps, as a batch of views does, and only the first `B` rows are read.
    """
    if layer is None:
        return features, None
    ended = jnp.zeros((1, len(features)), bool) if ended is None else ended
    return layer(features, jax.tree.map(lambda array: array[: ended.shape[1]], carry), ended)


def _apply_lstm_cell(input_projection: Array, hidden_projection: Array, carry: Carry) -> Carry:
    hidden, cell_state = carry
    scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), hidden.shape[1])[None]
    gates = _activate_gates(input_projection + hidden_projection, scale)
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=1)
    cell_state = forget_gate * cell_state + input_gate * candidate
    return output_gate * jnp.tanh(cell_state), cell_state


def _apply_gru_cell(input_projection: Array, hidden_projection: Array, carry: Carry) -> Carry:
    (hidden,) = carry
    input_gates, input_candidate = jnp.split(input_projection, [2 * hidden.shape[1]], axis=1)
    hidden_gates, hidden_candidate = jnp.split(hidden_projection, [2 * hidden.shape[1]], axis=1)
    reset_gate, update_gate = jnp.split(_activate_gates(input_gates + hidden_gates, 0.5), 2, axis=1)
    candidate = _activate_gates(input_candidate + reset_gate * hidden_candidate, 1.0)
    return (candidate + update_gate * (hidden - candidate),)


def _activate_gates(preactivations: Array, scale: float | np.ndarray) -> Array:
    """Returns the sigmoid where `scale` is 0.5, and tanh where it is 1.

    A CPU does not vectorise this if XLA fuses it with the multiplications that follow.
    """
    return prevent_cpu_fusion(scale * jnp.tanh(scale * preactivations) + (1 - scale))


class _CellArguments(NamedTuple):
    """The arguments of a `Cell`, for one step or stacked over `T`."""

    input_projection: Array
    hidden_projection: Array
    carry: Carry


class _Residuals(NamedTuple):
    """The values that the forward pass of `_scan_cell` saves for its backward pass."""

    kernel: Array
    bias: Array | None
    cell_arguments: _CellArguments
    should_reset: Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan_cell(
    cell: Cell, kernel: Array, bias: Array | None, inputs: Array, carry: Carry, should_reset: Array
) -> tuple[Carry, Array]:
    """Returns the last carry and the `[T, B, size]` outputs of `cell` on the projected `inputs`."""
    return _scan_cell_forward(cell, kernel, bias, inputs, carry, should_reset)[0]


def _scan_cell_forward(
    cell: Cell, kernel: Array, bias: Array | None, inputs: Array, carry: Carry, should_reset: Array
) -> tuple[tuple[Carry, Array], _Residuals]:
    def step(
        carry: Carry, scan_input: tuple[Array, Array]
    ) -> tuple[Carry, tuple[Array, Array, Carry]]:
        input_projection, should_reset = scan_input
        carry = _reset_carry(carry, should_reset)
        hidden_projection = carry[0] @ kernel if bias is None else carry[0] @ kernel + bias[None]
        next_carry = cell(input_projection, hidden_projection, carry)
        return next_carry, (next_carry[0], hidden_projection, carry)

    last_carry, stacked = jax.lax.scan(step, carry, (inputs, should_reset))
    outputs, hidden_projections, carries = stacked
    cell_arguments = _CellArguments(inputs, hidden_projections, carries)
    return (last_carry, outputs), _Residuals(kernel, bias, cell_arguments, should_reset)


def _scan_cell_backward(
    cell: Cell, residuals: _Residuals, cotangents: tuple[Carry, Array]
) -> tuple[Array, Array | None, Array, Carry, None]:
    """Computes the kernel's gradient in one matrix multiplication after the loop, not in it."""
    kernel, bias, cell_arguments, should_reset = residuals
    last_carry_grad, output_grads = cotangents
    transposed_kernel = kernel.T

    def step(
        carry_grad: Carry, scan_input: tuple[_CellArguments, Array, Array]
    ) -> tuple[Carry, tuple[Array, Array]]:
        arguments, should_reset, output_grad = scan_input
        _, pull_back = jax.vjp(cell, *arguments)
        carry_grad = (carry_grad[0] + output_grad, *carry_grad[1:])
        input_grad, projection_grad, carry_grad = pull_back(carry_grad)
        carry_grad = (carry_grad[0] + projection_grad @ transposed_kernel, *carry_grad[1:])
        return _reset_carry(carry_grad, should_reset), (input_grad, projection_grad)

    carry_grad, stacked_grads = jax.lax.scan(
        step, last_carry_grad, (cell_arguments, should_reset, output_grads), reverse=True
    )
    input_grads, projection_grads = stacked_grads
    hidden_states = jax.lax.collapse(cell_arguments.carry[0], 0, 2)
    projection_grads = jax.lax.collapse(projection_grads, 0, 2)
    bias_grad = None if bias is None else projection_grads.sum(axis=0)
    return hidden_states.T @ projection_grads, bias_grad, input_grads, carry_grad, None


_scan_cell.defvjp(_scan_cell_forward, _scan_cell_backward)


def _reset_carry(carry: Carry, should_reset: Array) -> Carry:
    return tuple(jnp.where(should_reset[:, None], 0.0, array) for array in carry)
