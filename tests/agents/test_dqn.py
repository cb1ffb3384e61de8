"""DQN, and the replay loop that it shares with C51, on a linear network."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import probes
from helpers.agent_methods import (
    apply_sgd_step,
    collect_batch,
    index_tree,
    infer_state_shapes,
    init_state,
    perturb_params,
    update_state,
)
from helpers.probes import assert_close, assert_config_error
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl import training
from purejaxrl.envs.trajectory import flatten_time
from purejaxrl.experiments.execution import run_functions
from purejaxrl.experiments.execution.plan import prepare_run_config
from purejaxrl.experiments.execution.scheduler import BatchSharding, jit_over_runs

KEY, ENV, GAMMA = jax.random.key(0), probes.MASKED, 0.9
BATCH = probes.make_masked_batch(2, 12)
LINEAR = {"torso": prl.MLP(()), "optimizer": optax.sgd, "max_grad_norm": None, "gamma": GAMMA}
DQN = prl.DQN(**LINEAR, num_envs=3, buffer_size=60, batch_size=8, learning_starts=6)
DUELING = DQN.replace(double=False, loss="Huber", dueling=True)


def init_perturbed_state(agent):
    """Returns a state whose online and target networks differ."""
    return perturb_params(init_state(agent, ENV))


@jax.jit
def compute_q_values(policy, params, views):
    """Returns `[B, A]` values, with a finite minimum for illegal actions, as rlax requires."""
    return jnp.maximum(policy.replace(params=params).compute_q_values(views), -1e9)


@jax.jit
def compute_reference_update(agent, state, steps):
    """Returns the loss, and the parameters after one step."""
    policy, target_params = agent.policy(ENV, state), state.target_params or state.params
    selector_params = state.params if agent.double else target_params

    def compute_loss(params):
        td_error = jax.vmap(rlax.double_q_learning)(
            compute_q_values(policy, params, steps.view),
            steps.action,
            steps.reward,
            GAMMA * ~steps.terminated,
            compute_q_values(policy, target_params, steps.final_view),
            compute_q_values(policy, selector_params, steps.final_view),
        )
        return (rlax.huber_loss if agent.loss == "huber" else rlax.l2_loss)(td_error).mean()

    loss, grads = jax.value_and_grad(compute_loss)(state.params)
    return loss, apply_sgd_step(state.params, grads, agent.learning_rate)


@pytest.mark.shipped
@pytest.mark.parametrize(
    "agent",
    [DQN, DUELING, DQN.replace(target_network=False)],
    ids=["double", "dueling-huber", "no-target-network"],
)
def test_dqn_update_matches_rlax(agent):
    agent = agent.replace(learning_rate=0.1).validate(ENV)
    state = init_perturbed_state(agent)
    expected_loss, expected_params = compute_reference_update(agent, state, flatten_time(BATCH))
    state, metrics = update_state(agent, ENV, state, BATCH)
    assert_allclose(metrics["loss"].total, expected_loss, rtol=1e-5)
    assert_close(state.params, expected_params)


@pytest.mark.shipped
def test_accumulated_batches_match_one_large_batch():
    state = init_perturbed_state(DQN)
    expected, _ = update_state(DQN, ENV, state, BATCH)
    actual, _ = update_state(DQN.replace(accumulate_batches=4), ENV, state, BATCH)
    assert_close(actual.params, expected.params)


def test_accumulate_batches_must_divide_batch():
    agent = DQN.replace(accumulate_batches=5)
    with assert_config_error("accumulate_batches = 5 must divide"):
        jax.eval_shape(agent.update, ENV, infer_state_shapes(agent, ENV), BATCH, KEY)


@pytest.mark.shipped
def test_mean_of_dueling_q_values_equals_value_head():
    state, views = init_perturbed_state(DUELING), index_tree(BATCH.view, 0)

    @jax.jit
    def compute_values(state):
        arrays = jax.tree.leaves(ENV.observation_space.encode(views.observation))
        features = jnp.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)
        head = state.params["value_head"]
        q_values, _ = DUELING.policy(ENV, state).compute_unmasked_q_values(views)
        return q_values.mean(axis=1), features @ head["kernel"][:, 0] + head["bias"][0]

    assert_allclose(*compute_values(state), atol=1e-5)


@pytest.mark.shipped
def test_target_network_starts_as_copy_and_is_copied_each_period():
    agent = DQN.replace(target_period=2)
    state = init_state(agent, ENV)
    assert_close(state.target_params, state.params, tolerance=0)
    state = perturb_params(state)
    first, _ = update_state(agent, ENV, state, BATCH)
    second, _ = update_state(agent, ENV, first, BATCH)
    assert_close(first.target_params, state.target_params, tolerance=0)
    assert_close(second.target_params, second.params, tolerance=0)


@pytest.mark.shipped
def test_target_tau_gives_polyak_average():
    agent = DQN.replace(target_period=1, target_tau=0.25)
    before = init_perturbed_state(agent)
    after = probes.to_numpy(update_state(agent, ENV, before, BATCH)[0])
    expected = jax.tree.map(
        lambda new, old: (new + 3 * old) / 4, after.params, before.target_params
    )
    assert_close(after.target_params, expected)


@pytest.mark.parametrize(("num_envs", "num_steps", "num_updates"), [(1, 1, 1), (7, 2, 3)])
def test_metrics_follow_warmup_target_period_and_schedules(num_envs, num_steps, num_updates):
    iteration_steps = num_envs * num_steps
    agent = DQN.replace(
        num_envs=num_envs,
        num_steps=num_steps,
        num_updates=num_updates,
        learning_starts=5 * iteration_steps,
        buffer_size=10 * iteration_steps,
        target_period=4,
        anneal_learning_rate=True,
        epsilon_start=0.5,
        epsilon_end=0.1,
        exploration_fraction=0.5,
    )
    metrics = probes.to_numpy(prl.train(agent, ENV, KEY, 40 * iteration_steps).metrics)
    iteration = np.arange(40)
    # The iteration that completes the warm-up is the first to learn.
    assert_allclose(np.isnan(metrics["loss"]), iteration < 4)
    assert_allclose(np.cumsum(metrics["target_syncs"]), (iteration - 3).clip(0) * num_updates // 4)
    assert_allclose(metrics["buffer_fill"], np.minimum((iteration + 1) / 10, 1), rtol=1e-6)
    assert_allclose(metrics["learning_rate"], 1e-3 * (1 - iteration / 40), rtol=1e-5)
    epsilon = np.where(iteration < 5, 1, np.interp(iteration, [0, 20], [0.5, 0.1]))
    assert_allclose(metrics["epsilon"], epsilon, rtol=1e-5)
    metrics = prl.train(agent, ENV, KEY, 400 * iteration_steps, log_points=40).metrics
    assert np.asarray(metrics["target_syncs"]).sum() == 396 * num_updates // 4


@pytest.mark.shipped
def test_priorities_follow_td_errors_and_weight_loss():
    agent = DQN.replace(prioritized=True, learning_starts=0, num_steps=4)
    get_priorities = jax.jit(lambda state, batch: state.priorities.tree.get(batch.index))
    state, batch, _ = collect_batch(agent, ENV, init_perturbed_state(agent))
    state, _ = update_state(agent, ENV, state, batch)
    state = state.replace(iteration=np.int32(1), horizon=np.int32(2))
    state, batch, _ = collect_batch(agent, ENV, state)
    batch, priority = probes.to_numpy((batch, get_priorities(state, batch)))
    assert_allclose(batch.weight, (priority.min() / priority) ** 0.7, rtol=1e-5)
    assert batch.weight.min() < 0.9

    policy, rows = jax.jit(agent.policy)(ENV, state), np.arange(agent.batch_size)
    q_values, next_q_values, target_q_values = (
        np.asarray(compute_q_values(policy, params, views))
        for params, views in [
            (state.params, batch.view),
            (state.params, batch.final_view),
            (state.target_params, batch.final_view),
        ]
    )
    target = batch.reward + GAMMA * target_q_values[rows, next_q_values.argmax(axis=1)]
    td_error = q_values[rows, batch.action] - target
    state, metrics = update_state(agent, ENV, state, batch)
    assert_allclose(get_priorities(state, batch), np.abs(td_error) ** 0.6, rtol=1e-3)
    assert_allclose(metrics["loss"].total, np.mean(batch.weight * td_error**2 / 2), rtol=1e-4)


@pytest.mark.parametrize(("keep_best_episodes", "run_count"), [(False, 1), (False, 2), (True, 2)])
def test_run_updates_replay_buffer_in_place(keep_best_episodes, run_count):
    """A copy of the buffer would appear in the compiler's memory analysis."""
    capacity = 2_000_000
    agent = DQN.replace(
        buffer_size=capacity, prioritized=True, n_step=2, keep_best_episodes=keep_best_episodes
    )
    config = prepare_run_config(agent, ENV, episode_log=0)
    state = jax.eval_shape(run_functions.start_training, 1, config, 0, None)
    accumulator = np.zeros((2, len(training.get_metric_names(*config, state)), 2), np.float32)
    batched_args = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((run_count, *array.shape), array.dtype),
        (config, state, accumulator),
    )
    sharding = BatchSharding((jax.devices()[0],), run_count)
    program = jit_over_runs(run_functions.continue_training, sharding, donate=True)
    memory = program.lower(np.int32(1), *batched_args).compile().memory_analysis()
    new_output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.temp_size_in_bytes + new_output_bytes < capacity


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (prl.DQN(buffer_size=100), "buffer_size=100 is less than batch_size = 128"),
        (prl.C51(buffer_size=200, num_steps=32), r"buffer_size=200 .* num_envs \* num_steps = 256"),
        (prl.DQN(buffer_size=200, n_step=30), r"buffer_size=200 .* num_envs \* n_step = 240"),
        (DQN.replace(keep_best_episodes=True, buffer_size=11), "keep_best_episodes .* = 12"),
        (prl.DQN(buffer_size=1e12), "buffer_size must be an integer <= "),
        (prl.DQN(learning_starts=5001), "learning_starts=5001 is more than the 5000 steps"),
        (prl.DQN(target_period=2.5), "target_period must be an integer"),
        (prl.DQN(target_tau=0), "target_tau must be a number > 0"),
        (prl.DQN(loss="hubber"), "unknown loss 'hubber'; did you mean 'huber'"),
        (prl.C51(num_atoms=1), "num_atoms must be an integer >= 2"),
        (prl.C51(v_min=1, v_max=1), "v_min=1.0 must be below v_max=1.0"),
    ],
)
def test_train_and_run_reject_invalid_settings(agent, message):
    with assert_config_error(message):
        prl.train(agent, ENV, KEY, 5005)
    with assert_config_error(message):
        prl.run(agent, ENV, 5005)
