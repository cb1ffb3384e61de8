"""PPO's `update` on constructed batches, against a reference in plain flax, optax and rlax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import probes
from helpers.agent_methods import index_tree, infer_state_shapes, init_state, update_state
from helpers.probes import assert_close, assert_config_error, make_observation
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import special

import purejaxrl as prl
from purejaxrl.agents.ppo import KL_SCALE_BOUNDS

KEY = jax.random.key(0)
T, B, HIDDEN_SIZE = 4, 3, 12
DISCRETE, BOX = probes.DISCRETE_CHOICE, probes.BOX_CHOICE

# Full-batch SGD, so that a step is the gradient times the learning rate. Optional coefficients
# have values without effect, and not None, so that the tests share one program.
CLIPPED = prl.PPO(
    num_envs=B,
    num_steps=T,
    num_epochs=3,
    num_minibatches=1,
    gamma=0.9,
    gae_lambda=0.8,
    learning_rate=0.3,
    critic_learning_rate=0.2,
    anneal_learning_rate=True,
    clip_eps=0.05,
    entropy_coef=0.1,
    max_grad_norm=np.inf,
    max_kl=np.inf,
    value_clip_eps=np.inf,
    torso=prl.MLP((HIDDEN_SIZE,)),
    optimizer=optax.sgd,
)
PENALIZED = CLIPPED.replace(policy_loss="kl")
SINGLE_STEP = CLIPPED.replace(num_epochs=1)
NORMALIZED = SINGLE_STEP.replace(normalize_observations=True, normalize_rewards=True)
ADAM = CLIPPED.replace(
    optimizer=optax.adam,
    learning_rate=0.01,
    critic_learning_rate=None,
    max_kl=None,
    value_clip_eps=None,
)


def init_ppo_state(agent, env=DISCRETE):
    """Returns the initial state, from one program for all values of the fields replaced here."""
    return init_state(agent.replace(policy_loss="clip", num_epochs=1, num_minibatches=1), env)


def update_ppo_state(agent, env=DISCRETE, state=None, batch=None):
    return update_state(agent, env, state or init_ppo_state(agent, env), batch or make_batch(env))


def make_batch(env=DISCRETE):
    """Environment 0 terminates at step 1, and environment 1 is truncated at steps 0 and 2."""
    random = np.random.default_rng(0)
    observations = np.float32(random.normal(size=(T + 1, B, 2)))
    terminated, truncated = np.zeros((2, T, B), bool)
    terminated[1, 0] = truncated[0, 1] = truncated[2, 1] = True
    ended = terminated | truncated
    final_view = prl.View(np.where(ended[..., None], -observations[1:], observations[1:]))
    action = random.normal(0, 1.5, (T, B, 2)) if env is BOX else random.integers(0, 2, (T, B))
    reward = np.float32(random.normal(size=(T, B)))
    view = prl.View(observations[:-1])
    return prl.Trajectory(view, action, reward, terminated, truncated, final_view)


def flatten_params(params):
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(probes.to_numpy(params))])


def apply_network(params, observation):
    """Returns the policy head's outputs and the values."""

    def apply_layers(torso, head):
        hidden = nn.Dense(HIDDEN_SIZE).apply({"params": params[torso]["Dense_0"]}, observation)
        return nn.Dense(len(params[head]["bias"])).apply({"params": params[head]}, nn.tanh(hidden))

    critic_torso = "critic_torso" if "critic_torso" in params else "torso"
    return apply_layers("torso", "policy_head"), apply_layers(critic_torso, "value_head")[..., 0]


def compute_policy_terms(params, old_params, batch):
    """Returns the log probability, the entropy and KL(old || new), from their definitions."""
    new, old = (apply_network(x, batch.view.observation)[0] for x in (params, old_params))
    if "log_std" not in params:
        new, old = jax.nn.log_softmax(new), jax.nn.log_softmax(old)
        log_prob = jnp.where(batch.action == 1, new[..., 1], new[..., 0])
        return log_prob, -(jnp.exp(new) * new).sum(-1), (jnp.exp(old) * (old - new)).sum(-1)
    std, old_std = jnp.exp(params["log_std"]), jnp.exp(old_params["log_std"])
    log_prob = jax.scipy.stats.norm.logpdf(batch.action, new, std).sum(-1)
    kl = jnp.log(std / old_std) + (old_std**2 + (old - new) ** 2) / (2 * std**2) - 0.5
    return log_prob, jnp.log(std * np.sqrt(2 * np.pi * np.e)).sum(), kl.sum(-1)


def compute_advantages(agent, params, batch):
    """Returns the generalised advantage estimates and the values."""
    _, value = apply_network(params, batch.view.observation)
    _, next_value = apply_network(params, batch.final_view.observation)
    td_errors = batch.reward + agent.gamma * ~batch.terminated * next_value - value
    advantages = [0.0]
    for td_error, ended in zip(td_errors[::-1], batch.ended[::-1], strict=True):
        advantages.insert(0, td_error + agent.gamma * agent.gae_lambda * ~ended * advantages[0])
    return jnp.stack(advantages[:-1]), value


def compute_reference_loss(params, old_params, agent, batch):
    advantage, old_value = compute_advantages(agent, old_params, batch)
    target = old_value + advantage
    if agent.normalize_advantages:
        advantage = (advantage - advantage.mean()) / advantage.std()
    log_prob, entropy, kl = compute_policy_terms(params, old_params, batch)
    ratio = jnp.exp(log_prob - compute_policy_terms(old_params, old_params, batch)[0])
    if agent.policy_loss.func is prl.kl_penalty_loss:
        surrogate = jnp.mean(agent.kl_coef * kl - ratio * advantage)
    else:
        surrogate = rlax.clipped_surrogate_pg_loss(ratio.ravel(), advantage.ravel(), agent.clip_eps)
    _, value = apply_network(params, batch.view.observation)
    value_losses = optax.l2_loss(value, target)
    if agent.value_clip_eps is not None:
        change = jnp.clip(value - old_value, -agent.value_clip_eps, agent.value_clip_eps)
        clipped_losses = optax.l2_loss(old_value + change, target)
        value_losses = jnp.where(clipped_losses > value_losses + 1e-6, clipped_losses, value_losses)
    loss = surrogate + agent.value_coef * value_losses.mean() - agent.entropy_coef * entropy.mean()
    return loss, {
        "policy_loss": surrogate,
        "value_loss": value_losses.mean(),
        "entropy": entropy.mean(),
        "kl": kl.mean(),
        "clip_fraction": jnp.mean(jnp.abs(ratio - 1) > agent.clip_eps),
        "explained_variance": 1 - jnp.var(target - old_value) / jnp.var(target),
    }


@jax.jit
def run_reference_epochs(agent, old_params, batch):
    """Returns the parameters and the metrics after each epoch."""
    critic_rate = agent.critic_learning_rate
    critic_rate = agent.learning_rate if critic_rate is None else critic_rate
    learning_rates = dict.fromkeys(old_params, agent.learning_rate)
    learning_rates |= {"critic_torso": critic_rate, "value_head": critic_rate}
    clip, optimizer = optax.clip_by_global_norm(agent.max_grad_norm), agent.optimizer(1.0)
    compute_gradient = jax.grad(compute_reference_loss, has_aux=True)

    def run_epoch(carry, _):
        params, optimizer_state = carry
        grads, metrics = compute_gradient(params, old_params, agent, batch)
        metrics["grad_norm"] = optax.tree.norm(grads)
        updates, optimizer_state = optimizer.update(clip.update(grads, ())[0], optimizer_state)
        updates = {name: optax.tree.scale(learning_rates[name], updates[name]) for name in updates}
        params = optax.apply_updates(params, updates)
        return (params, optimizer_state), (params, metrics)

    carry = old_params, optimizer.init(old_params)
    with jax.numpy_rank_promotion("allow"):
        return jax.lax.scan(run_epoch, carry, length=agent.num_epochs)[1]


def compute_reference_update(agent, env=DISCRETE, epoch_count=3):
    """Returns the parameters after `epoch_count` epochs, and the metrics' means over them."""
    old_params = init_ppo_state(agent, env).params
    params, metrics = run_reference_epochs(agent.validate(env), old_params, make_batch(env))
    means = {name: np.asarray(values)[:epoch_count].mean() for name, values in metrics.items()}
    return index_tree(params, epoch_count - 1), means


CASES = {
    "clipped": (CLIPPED, DISCRETE),
    "gradient-clipping": (CLIPPED.replace(max_grad_norm=0.1, learning_rate=3), DISCRETE),
    "value-clipping": (CLIPPED.replace(value_clip_eps=0.01), DISCRETE),
    "frozen-critic": (CLIPPED.replace(critic_learning_rate=0), DISCRETE),
    "penalized": (PENALIZED.replace(kl_coef=3), DISCRETE),
    "penalized-box": (PENALIZED.replace(learning_rate=0.05), BOX),
    "adam-box": (ADAM, BOX),
    "shared-torso": (CLIPPED.replace(shared_torso=True, normalize_advantages=False), DISCRETE),
}


@pytest.mark.shipped
@pytest.mark.parametrize(("agent", "env"), CASES.values(), ids=CASES)
def test_ppo_update_matches_reference(agent, env):
    state, metrics = update_ppo_state(agent, env)
    expected_params, expected_metrics = compute_reference_update(agent, env)
    metrics["explained_variance"] = metrics["explained_variance"].total
    assert_close(state.params, expected_params, 1e-4)
    assert_close({name: metrics[name] for name in expected_metrics}, expected_metrics, 1e-4)
    assert expected_metrics["clip_fraction"] > 0
    assert ("critic_torso" in state.params) != agent.shared_torso


@pytest.mark.shipped
@pytest.mark.parametrize(("max_kl", "step_count"), [(1e-6, 1), (np.inf, 3)])
def test_max_kl_keeps_only_steps_before_limit(max_kl, step_count):
    state, metrics = update_ppo_state(CLIPPED.replace(max_kl=max_kl))
    expected_params, _ = compute_reference_update(CLIPPED, epoch_count=step_count)
    assert_close(state.params, expected_params, 1e-4)
    # The minibatch that exceeds the limit is logged, and none after it.
    _, expected_metrics = compute_reference_update(CLIPPED, epoch_count=min(step_count + 1, 3))
    assert_allclose(metrics["kl"], expected_metrics["kl"], rtol=1e-3)


def record_loss_term(agent, term_name, batch=None):
    """Updates `agent`. Returns its state, and one `LossTerms` field of each minibatch."""
    values = []

    def record_and_compute_loss(terms):
        jax.debug.callback(values.append, getattr(terms, term_name), ordered=True)
        return prl.clipped_loss(terms)

    state, _ = update_ppo_state(agent.replace(policy_loss=record_and_compute_loss), batch=batch)
    jax.effects_barrier()
    return state, np.array(values)


def test_max_kl_stops_optimizer_for_rest_of_update():
    state, kl = record_loss_term(ADAM.replace(num_minibatches=T * B, max_kl=1e-3), "kl")
    is_exceeded = kl[:, 0] > 1e-3
    stop_index = is_exceeded.argmax()
    assert not is_exceeded[stop_index:].all()
    assert optax.tree.get(state.optimizer_state, "count") == stop_index > 0


def test_each_epoch_is_new_permutation_of_examples():
    agent = CLIPPED.replace(num_minibatches=4, normalize_advantages=False, gamma=0)
    batch = make_batch().replace(reward=1000.0 * np.arange(T * B).reshape(T, B))
    _, advantages = record_loss_term(agent, "advantage", batch)
    assert advantages.shape == (3 * 4, 3)
    indices_by_epoch = np.round(advantages.reshape(3, -1) / 1000)
    assert (np.sort(indices_by_epoch) == np.arange(T * B)).all()
    assert len(np.unique(indices_by_epoch, axis=0)) == 3


@pytest.mark.shipped
@pytest.mark.parametrize(
    "optimizer", [optax.sgd, optax.inject_hyperparams(optax.sgd)], ids=["sgd", "injected"]
)
def test_annealing_scales_both_learning_rates_by_remaining_budget(optimizer):
    agent = CLIPPED.replace(optimizer=optimizer)
    state = init_ppo_state(agent).replace(iteration=np.int32(3), horizon=np.int32(4))
    state, metrics = update_ppo_state(agent, state=state)
    scaled_agent = CLIPPED.replace(learning_rate=0.3 / 4, critic_learning_rate=0.2 / 4)
    assert_close(state.params, compute_reference_update(scaled_agent)[0], 1e-4)
    assert_allclose(metrics["learning_rate"], 0.3 / 4)


@pytest.mark.shipped
def test_final_kl_is_exact_divergence_from_old_to_new_policy():
    agent = PENALIZED.replace(learning_rate=3, kl_coef=0)
    state, metrics = update_ppo_state(agent)
    observations = make_batch().view.observation.reshape(-1, 2)
    old, new = (
        np.asarray(jax.vmap(agent.policy(DISCRETE, policy_state).distribution)(observations))
        for policy_state in (init_ppo_state(agent), state)
    )
    forward_kl, reverse_kl = (special.rel_entr(*x).sum(1).mean() for x in ((old, new), (new, old)))
    assert_allclose(metrics["final_kl"], forward_kl, rtol=1e-3)
    assert abs(forward_kl / reverse_kl - 1) > 0.05


@pytest.mark.shipped
@pytest.mark.parametrize(
    ("kl_over_target", "initial_scale", "expected_scale"),
    [
        (2.05, 2, 3),
        (1.95, 2, 2),
        (0.51, 3, 3),
        (0.49, 3, 2),
        (10, 0.9 * KL_SCALE_BOUNDS[1], KL_SCALE_BOUNDS[1]),
        (0.1, 1.1 * KL_SCALE_BOUNDS[0], KL_SCALE_BOUNDS[0]),
    ],
)
def test_kl_scale_adapts_within_bounds(kl_over_target, initial_scale, expected_scale):
    agent = PENALIZED.replace(kl_coef=0.01)
    state = init_ppo_state(agent).replace(kl_scale=np.float32(initial_scale))
    kl = float(update_ppo_state(agent, state=state)[1]["final_kl"])
    state, metrics = update_ppo_state(agent.replace(kl_target=kl / kl_over_target), state=state)
    assert_allclose(metrics["kl_coef"], 0.01 * initial_scale, rtol=1e-6)
    assert_allclose(state.kl_scale, expected_scale, rtol=1e-6)


@pytest.mark.shipped
def test_kl_penalty_uses_adapted_coefficient():
    state = init_ppo_state(PENALIZED).replace(kl_scale=np.float32(3))
    state, _ = update_ppo_state(PENALIZED, state=state)
    assert_close(state.params, compute_reference_update(PENALIZED.replace(kl_coef=3))[0], 1e-4)


def compute_weighted_loss(weight, terms):
    return weight * prl.clipped_loss(terms), {"weight": weight, "kl": terms.kl}


@pytest.mark.shipped
def test_custom_policy_loss_has_traced_arguments_and_logs_extras():
    agent = CLIPPED.replace(entropy_coef=0)
    initial_state, batch = init_ppo_state(agent), make_batch()

    def update_with_weight(weight):
        weighted_agent = agent.replace(policy_loss=Partial(compute_weighted_loss, weight))
        state, metrics = weighted_agent.update(DISCRETE, initial_state, batch, KEY)
        return state.params, metrics

    params, metrics = jax.jit(jax.vmap(update_with_weight))(np.float32([1, 0]))
    assert_close(index_tree(params, 0), compute_reference_update(agent)[0], 1e-4)
    assert_close(index_tree(params["policy_head"], 1), initial_state.params["policy_head"], 0)
    assert_allclose(metrics["loss/weight"], [1, 0])
    assert_allclose(metrics["loss/kl"], metrics["kl"])


def test_custom_torso_is_not_shared_with_critic():
    torso = nn.Sequential([nn.Dense(5), nn.Sequential([nn.tanh, nn.Dense(7)])])
    agent = SINGLE_STEP.replace(torso=torso, learning_rate=0)
    before, after = init_ppo_state(agent).params, update_ppo_state(agent)[0].params
    assert_close(after["torso"], before["torso"], 0)
    old_weights, new_weights = (flatten_params(x["critic_torso"]) for x in (before, after))
    assert len(old_weights) == 3 * 5 + 6 * 7
    assert (old_weights != new_weights).all()


def test_critic_torso_may_differ_from_actor_torso():
    agent = prl.PPO(torso=prl.MLP((3,)), critic_torso=prl.MLP((5, 7)))
    params = infer_state_shapes(agent, DISCRETE).params
    shapes = [params[head]["kernel"].shape for head in ("policy_head", "value_head")]
    assert shapes == [(3, 2), (7, 1)]


def test_update_accepts_numpy_batch_with_other_dtypes_and_size():
    agent = SINGLE_STEP.replace(num_envs=8, normalize_rewards=True, gamma=0)
    batch = make_batch().replace(reward=np.full((T, B), -3))
    batch = batch.replace(terminated=batch.terminated * 1.0, truncated=batch.truncated * 1)
    # A closure, since `jit` would convert an argument's NumPy arrays before `update` sees them.
    state, _ = jax.jit(lambda: agent.update(DISCRETE, agent.init(DISCRETE, KEY), batch, KEY))()
    assert_allclose(state.reward_scaler.scale, 3)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("reward", np.zeros(T * B)),
        ("action", np.zeros((T, B, 1), int)),
        ("truncated", np.zeros((T, 1), bool)),
        ("final_view", prl.View(np.zeros((T, B, 3)))),
        ("view", prl.View(np.zeros((T, B, 2)), np.ones(2, bool))),
    ],
)
def test_update_rejects_batch_field_with_wrong_shape(field, value):
    state = infer_state_shapes(CLIPPED, DISCRETE)
    with assert_config_error(f"batch.{field}"):
        CLIPPED.update(DISCRETE, state, make_batch().replace(**{field: value}), KEY)


@pytest.mark.shipped
def test_policy_applies_observation_statistics():
    batch, observation = make_batch(), make_observation()
    observations = batch.view.observation * np.float32([2, 0.1]) + np.float32([3, -1])
    state, _ = update_ppo_state(NORMALIZED, batch=batch.replace(view=prl.View(observations)))
    policy = NORMALIZED.policy(DISCRETE, state)
    standardized = (observation - observations.mean((0, 1))) / observations.std((0, 1))
    logits, value = jax.jit(apply_network)(state.params, np.clip(standardized, -10, 10))
    assert_allclose(policy.distribution(observation), special.softmax(logits), rtol=1e-4)
    assert_allclose(policy.value(observation), value * state.reward_scaler.scale, rtol=1e-4)


@pytest.mark.shipped
def test_reward_scale_tracks_discounted_sums_across_batches():
    batch, running_sum, sums = make_batch(), np.zeros(B), []
    state, _ = update_ppo_state(NORMALIZED)
    state, _ = update_ppo_state(NORMALIZED, state=state)
    for time in [*range(T)] * 2:
        sums.append(0.9 * running_sum + batch.reward[time])
        running_sum = sums[-1] * ~batch.ended[time]
    assert_allclose(state.reward_scaler.scale, np.sqrt(np.mean(np.square(sums))), rtol=1e-5)


@pytest.mark.shipped
def test_normalized_update_is_invariant_to_reward_scale():
    batch = make_batch()
    state, scaled_state = (
        update_ppo_state(NORMALIZED, batch=batch.replace(reward=batch.reward * factor))[0]
        for factor in (1, 1e4)
    )
    assert_close(scaled_state.params, state.params)
    value, scaled_value = (
        NORMALIZED.policy(DISCRETE, policy_state).value(make_observation())
        for policy_state in (state, scaled_state)
    )
    assert_allclose(scaled_value, 1e4 * float(value), rtol=1e-4)


@pytest.mark.shipped
def test_normalized_update_is_finite_with_zero_rewards():
    batch = make_batch().replace(reward=np.zeros((T, B), np.float32))
    state, _ = update_ppo_state(NORMALIZED, batch=batch)
    assert np.isfinite(flatten_params(state.params)).all()
