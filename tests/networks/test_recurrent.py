import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.probes import assert_close

import purejaxrl as prl

HIDDEN_SIZE = 3
ENDED = np.array([[0, 1], [1, 0], [0, 0], [0, 1]], bool)


def split_gate_params(params, gate_names):
    """Returns each gate's kernel and any bias, from a layer that concatenates them."""
    arrays = {name: params[name] for name in ("kernel", "bias") if name in params}
    splits = {name: jnp.split(array, len(gate_names), axis=-1) for name, array in arrays.items()}
    return {
        gate: {name: split[index] for name, split in splits.items()}
        for index, gate in enumerate(gate_names)
    }


def apply_flax_lstm(params, carry, features):
    inputs, hidden = split_gate_params(params["input"], "ifgo"), split_gate_params(params, "ifgo")
    flax_params = {}
    for gate in "ifgo":
        flax_params[f"i{gate}"] = {"kernel": inputs[gate]["kernel"]}
        flax_params[f"h{gate}"] = {"kernel": hidden[gate]["kernel"], "bias": inputs[gate]["bias"]}
    # flax's carry has the cell state first.
    return nn.LSTMCell(HIDDEN_SIZE).apply({"params": flax_params}, carry[::-1], features)[0][::-1]


def apply_flax_gru(params, carry, features):
    inputs, hidden = split_gate_params(params["input"], "rzn"), split_gate_params(params, "rzn")
    flax_params = {"in": inputs["n"], "hn": hidden["n"]}
    for gate in "rz":  # flax has one bias for each of these gates
        bias = inputs[gate]["bias"] + hidden[gate]["bias"]
        flax_params[f"i{gate}"] = {"kernel": inputs[gate]["kernel"], "bias": bias}
        flax_params[f"h{gate}"] = {"kernel": hidden[gate]["kernel"]}
    return (nn.GRUCell(HIDDEN_SIZE).apply({"params": flax_params}, carry[0], features)[0],)


@pytest.mark.parametrize(
    ("layer", "apply_flax_cell"),
    [(prl.LSTM(HIDDEN_SIZE), apply_flax_lstm), (prl.GRU(HIDDEN_SIZE), apply_flax_gru)],
    ids=["lstm", "gru"],
)
def test_recurrent_layer_outputs_and_gradients_match_flax(layer, apply_flax_cell):
    random = np.random.default_rng(0)
    templates = np.zeros((ENDED.size, 5), np.float32), jax.eval_shape(lambda: layer.blank(2))
    param_types = jax.eval_shape(layer.init, jax.random.key(0), *templates, ENDED)["params"]
    arguments = jax.tree.map(
        lambda template: np.float32(random.normal(size=template.shape)), (param_types, *templates)
    )

    def apply_layer(params, features, carry):
        return layer.apply({"params": params}, features, carry, ENDED)

    def apply_reference(params, features, carry):
        def step(carry, scan_input):
            step_features, ended = scan_input
            carry = apply_flax_cell(params, carry, step_features)
            return tuple(array * ~ended[:, None] for array in carry), carry

        _, carries = jax.lax.scan(step, carry, (features.reshape(*ENDED.shape, -1), ENDED))
        return carries[0].reshape(-1, HIDDEN_SIZE), tuple(array[-1] for array in carries)

    def compute_gradients_and_outputs(function):
        def compute_loss(arguments):
            outputs = function(*arguments)
            return sum(jnp.sin(array).sum() for array in jax.tree.leaves(outputs)), outputs

        return jax.jit(jax.grad(compute_loss, has_aux=True))(arguments)

    actual = compute_gradients_and_outputs(apply_layer)
    assert_close(actual, compute_gradients_and_outputs(apply_reference), 1e-4)
