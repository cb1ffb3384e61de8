"""The kernels on functions that read a torso's features, or have parameters outside the network."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict
from helpers.probes import assert_close, assert_config_error

import purejaxrl as prl
from purejaxrl import kernels
from purejaxrl.kernels import tuning
from purejaxrl.kernels.networks import find_perceptrons
from purejaxrl.networks import ActorCritic

NETWORK = ActorCritic(prl.MLP((8,)), prl.MLP((6,)), action_size=2, continuous=True)
RANDOM = np.random.default_rng(0)
OBSERVATIONS = np.float32(RANDOM.normal(size=(10, 3)))
INDICES = np.arange(10, dtype=np.int32).reshape(2, 5)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)
FEATURES_MESSAGE = "the torso's features are used"


def sample_array(*shape):
    return np.asarray(RANDOM.normal(size=shape), np.float32)


PARAMS = jax.tree.map(
    lambda array: sample_array(*array.shape),
    jax.eval_shape(NETWORK.init, jax.random.key(0), OBSERVATIONS, None)["params"],
)


def apply_network(params, observations):
    """Returns the policy's outputs, the values, and each torso's features by its name."""
    (outputs, values, *_), variables = NETWORK.apply(
        {"params": params}, observations, None, capture_intermediates=True
    )
    intermediates = variables["intermediates"]
    features = {name: intermediates[name]["__call__"][0] for name in ("torso", "critic_torso")}
    return outputs, values, features


def create_layout(params):
    return kernels.ParameterLayout(params, find_perceptrons(NETWORK))


def create_loss(compute_term):
    """Returns a loss that adds `compute_term(params, values, features)`, which has metrics too."""

    def compute_losses(params, observations):
        outputs, values, features = apply_network(params, observations)
        term, metrics = compute_term(params, values, features)
        return jnp.square(outputs[:, :2]).sum(axis=1) + jnp.square(values) + term, metrics

    return compute_losses


def apply_gradients(carry, gradients, norm, metrics):
    params, optimizer_state = carry
    updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), metrics | {"norm": norm}


def train_in_kernels(compute_losses, params):
    carry = params, OPTIMIZER.init(params)
    result = kernels.scan_minibatches(
        lambda params, _, observations: compute_losses(params, observations),
        apply_gradients,
        carry,
        OBSERVATIONS,
        INDICES,
        create_layout(params),
    )
    return result.carry, result.records


def train_in_xla(compute_losses, params):
    def compute_means(params, observations):
        return jax.tree.map(jnp.mean, compute_losses(params, observations))

    def step(carry, observations):
        gradients, metrics = jax.grad(compute_means, has_aux=True)(carry[0], observations)
        return apply_gradients(carry, gradients, optax.tree.norm(gradients), metrics)

    return jax.lax.scan(step, (params, OPTIMIZER.init(params)), OBSERVATIONS[INDICES])


def assert_training_matches_xla(compute_losses, params):
    actual, expected = (
        jax.jit(train, static_argnums=0)(compute_losses, params)
        for train in (train_in_kernels, train_in_xla)
    )
    assert_close(actual, expected, 1e-4)


def trace_training(compute_losses, params=PARAMS):
    jax.eval_shape(lambda params: train_in_kernels(compute_losses, params), params)


@jax.custom_vjp
def send_gradient_to_features(values, features):
    """Returns `values`, so that only the backward pass involves `features`."""
    return values


send_gradient_to_features.defvjp(
    lambda values, features: (values, None),
    lambda _, cotangent: (cotangent, jnp.tile(cotangent[:, None], (1, 6))),
)


@jax.custom_vjp
def scale_gradient(values, factors):
    return values


scale_gradient.defvjp(
    lambda values, factors: (values, factors),
    lambda factors, cotangent: (cotangent * factors, None),
)

FEATURE_TERMS = {
    "value": lambda params, values, features: (features["torso"].sum(axis=1), {}),
    "auxiliary head": lambda params, values, features: (
        features["torso"] @ params["auxiliary"],
        {},
    ),
    "metric": lambda params, values, features: (0.0, {"first": features["critic_torso"][:, 0]}),
    "gradient of the heads": lambda params, values, features: (
        scale_gradient(values, features["critic_torso"][:, 0]),
        {},
    ),
    "gradient of the torso": lambda params, values, features: (
        send_gradient_to_features(values, features["critic_torso"]),
        {},
    ),
}


@pytest.mark.parametrize("usage", FEATURE_TERMS)
def test_scan_minibatches_rejects_loss_that_uses_features(usage):
    with pytest.raises(kernels.UnsupportedError, match=f"in the loss, {FEATURES_MESSAGE}"):
        trace_training(create_loss(FEATURE_TERMS[usage]), PARAMS | {"auxiliary": sample_array(8)})


def test_scan_minibatches_accepts_unused_features():
    def compute_term(params, values, features):
        jnp.sort(jax.nn.relu(features["torso"]))
        return values * features["torso"].shape[1], {"width": features["critic_torso"].shape[1]}

    assert_training_matches_xla(create_loss(compute_term), PARAMS)


@pytest.mark.parametrize(
    "select_result",
    [lambda features: features, lambda features: jax.nn.relu(features["critic_torso"]).sum()],
    ids=["returned", "reduced"],
)
def test_forward_kernel_rejects_result_that_uses_features(select_result):
    def compute_result():
        return select_result(apply_network(PARAMS, OBSERVATIONS)[2])

    with pytest.raises(kernels.UnsupportedError, match=f"forward pass, {FEATURES_MESSAGE}"):
        kernels.call_with_forward_kernel(compute_result, create_layout(PARAMS), PARAMS)


def test_forward_kernel_accepts_unused_features_and_auxiliary_parameters():
    def compute_values(params):
        _, values, features = apply_network(params, OBSERVATIONS)
        features["torso"] @ params["auxiliary"]
        return values * params["auxiliary"][0, 0]

    def compute_in_kernel(params):
        layout = create_layout(params)
        return kernels.call_with_forward_kernel(lambda: compute_values(params), layout, params)

    params = PARAMS | {"auxiliary": sample_array(8, 100)}
    assert_close(jax.jit(compute_in_kernel)(params), jax.jit(compute_values)(params), 1e-4)


def test_scan_rollout_rejects_step_that_uses_features():
    def step(observation, noise):
        return observation + noise, apply_network(PARAMS, observation[None])[2]["torso"][0]

    with pytest.raises(kernels.UnsupportedError, match=FEATURES_MESSAGE):
        kernels.scan_rollout(step, OBSERVATIONS, OBSERVATIONS[None], create_layout(PARAMS), PARAMS)


@pytest.mark.parametrize(
    ("max_update_batch_size", "expected_kernel"), [(512, "update_kernel"), (0, "optimizer_kernel")]
)
def test_scan_minibatches_trains_auxiliary_parameters(
    max_update_batch_size, expected_kernel, monkeypatch, caplog
):
    def compute_term(params, values, features):
        auxiliary = params["auxiliary"]
        error = values * auxiliary["scale"] - auxiliary["value_head"]["bias"][0]
        return jnp.tanh(error) + jnp.square(params["log_std"]).sum(), {"error": error}

    monkeypatch.setattr(tuning, "MAX_UPDATE_BATCH_SIZE", max_update_batch_size)
    caplog.set_level(logging.INFO, "purejaxrl.kernels")
    # The path of this bias ends with the path of the network's value head bias.
    auxiliary = {
        "scale": sample_array(),
        "unused": sample_array(4, 5),
        "value_head": {"bias": sample_array(1)},
    }
    assert_training_matches_xla(create_loss(compute_term), PARAMS | {"auxiliary": auxiliary})
    assert f"Using {expected_kernel}" in caplog.text


def scale_observations(params, observations):
    return apply_network(params, observations * params["auxiliary"])[1], {}


def freeze_torso(params, observations):
    params = params | {"critic_torso": jax.lax.stop_gradient(params["critic_torso"])}
    return apply_network(params, observations)[1], {}


def apply_network_twice(params, observations):
    return apply_network(params, observations)[1] - apply_network(params, -observations)[1], {}


def penalize_weights(params, observations):
    return apply_network(params, observations)[1] + params["value_head"]["kernel"].sum(), {}


def compute_values(params, observations):
    return apply_network(params, observations)[1], {}


@pytest.mark.parametrize(
    ("compute_losses", "auxiliary", "message"),
    [
        (scale_observations, sample_array(), "the input of the network depends on a parameter"),
        (freeze_torso, sample_array(), "critic_torso is applied with parameters other than"),
        (apply_network_twice, sample_array(), "must be applied exactly once"),
        (penalize_weights, sample_array(), "the weights of an MLP are read"),
        (compute_values, sample_array(20, 20), "'auxiliary'.* 402 elements, and the limit is 128"),
    ],
)
def test_scan_minibatches_rejects_unsupported_use_of_parameters(compute_losses, auxiliary, message):
    with pytest.raises(kernels.UnsupportedError, match=message):
        trace_training(compute_losses, PARAMS | {"auxiliary": auxiliary})


@pytest.mark.parametrize(
    ("auxiliary", "message"),
    [
        ((sample_array(2), sample_array(2)), "is a tuple"),
        (FrozenDict(scale=sample_array()), "is a FrozenDict"),
        ({}, "is a dict, and must be an array or a non-empty dict"),
        ({0: sample_array()}, "with string keys"),
        (None, "is a NoneType"),
        (np.zeros(2, np.float16), "has dtype float16"),
        (sample_array(0), r"has dtype float32 and shape \(0,\)"),
    ],
)
def test_select_implementation_rejects_unsupported_parameters(auxiliary, message):
    params = PARAMS | {"auxiliary": auxiliary}
    with assert_config_error(rf"cannot be used: params\['auxiliary'\] .*{message}"):
        kernels.select_implementation("triton", NETWORK, params, lambda layout: None, lambda: None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"has_critic": False}, "has_critic=False"), ({"critic_memory": prl.GRU(4)}, "critic_memory")],
)
def test_find_perceptrons_rejects_unsupported_network(fields, message):
    with pytest.raises(kernels.UnsupportedError, match=message):
        find_perceptrons(NETWORK.clone(**fields))
