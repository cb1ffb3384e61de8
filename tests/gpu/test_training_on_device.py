"""End-to-end runs on the default device, as users configure it. `make test-gpu` runs these.

On a CPU the sizes are tiny and the kernels are interpreted, which only shows that the tests run.
"""

import jax
import numpy as np
import optax
import pytest
from helpers.probes import assert_close, compute_relative_error

import purejaxrl as prl

IS_GPU = jax.default_backend() == "gpu"
KEY = jax.random.key(0)
RUN_OPTIONS = {"progress": False, "log_points": 4}
TINY_SETTINGS = {"num_steps": 4, "num_epochs": 1, "num_minibatches": 1, "torso": prl.MLP((8,))}
SMALL_DQN = prl.DQN(num_steps=8, learning_starts=0, buffer_size=1000, target_period=2)
# Those on Acrobot and Breakout use the gradient kernel, and the others the update kernel.
WORKLOADS = {
    "CartPole": (prl.PPO(num_envs=4, num_steps=128), "CartPole-v1"),
    "Pendulum": (prl.PPO(shared_torso=True, torso=prl.MLP((128, 128), "relu")), "Pendulum-v1"),
    "Acrobot": (prl.PPO(num_envs=1000, num_steps=50, normalize_observations=True), "Acrobot-v1"),
    "Breakout": (prl.PPO(num_envs=64, torso=prl.MLP(activation="relu")), "Breakout-MinAtar"),
    "A2C": (prl.A2C(), "CartPole-v1"),
    "PQN": (prl.PQN(), "CartPole-v1"),
    "DQN": (SMALL_DQN.replace(prioritized=True, dueling=True, num_updates=4), "CartPole-v1"),
    "DQN on Breakout": (SMALL_DQN, "Breakout-MinAtar"),
}
# The scores that the presets exceed when XLA trains them on a CPU.
TRAINED_SCORES = {"CartPole-v1": 475, "Acrobot-v1": -90, "Pendulum-v1": -180}
UNTRAINED_SCORE = 5  # any policy exceeds this on CartPole, the only task of the tiny runs


@pytest.fixture(autouse=True)
def use_default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(params=WORKLOADS if IS_GPU else ["CartPole"])
def workload(request):
    agent, name = WORKLOADS[request.param]
    agent, env = (
        agent.replace(kernels="triton", **({} if IS_GPU else TINY_SETTINGS)),
        prl.make(name),
    )
    return agent.validate(env), env


def compute_extras(agent, env, state, batch):
    """Returns XLA's values for the `extras` of a rollout in a tuple, which is empty for DQN."""
    policy = agent.policy(env, state)
    if isinstance(agent, prl.DQN):
        return ()
    if isinstance(agent, prl.PQN):
        return (jax.vmap(policy.compute_q_values)(batch.view).max(axis=-1),)
    return (jax.vmap(policy.forward)(batch.view).action_outputs,)


def test_tf32_kernel_error_is_comparable_to_xla(workload):
    agent, env = workload
    agent = agent.replace(optimizer=optax.sgd, learning_rate=0.01)

    def compute_all_results(key):
        state = agent.init(env, key)
        state, batch, _ = agent.collect(env, state, key)

        def compute_results(kernels, precision):
            with jax.default_matmul_precision(precision):
                variant = agent.replace(kernels=kernels)
                params = variant.update(env, state, batch, key)[0].params
                extras = compute_extras(variant, env, state, batch)
            return optax.tree.sub(params, state.params), *extras

        update, *extras = compute_results("triton", None)
        return (
            (update, batch.extras) if extras else (update,),
            compute_results("xla", None),
            compute_results("xla", "highest"),
        )

    keys = jax.random.split(KEY, 8 if IS_GPU else 1)
    all_results = jax.jit(jax.vmap(compute_all_results))(keys)
    for kernel_result, xla_result, exact_result in zip(*all_results, strict=True):
        kernel_error = compute_relative_error(kernel_result, exact_result)
        xla_error = compute_relative_error(xla_result, exact_result)
        assert kernel_error < max(1e-2, 3 * xla_error)


def test_kernels_are_deterministic(workload):
    agent, env = workload
    # More programs than the GPU runs at once, so that their timing varies.
    seed_count = max(4, 2400 // agent.num_envs) if IS_GPU else 2
    env_steps = 3 * agent.steps_per_iteration
    train = jax.jit(jax.vmap(lambda key: prl.train(agent, env, key, env_steps).state))
    first, *others = (train(jax.random.split(KEY, seed_count)) for _ in range(3))
    for other in others:
        assert_close(other, first, tolerance=0)


@pytest.mark.parametrize(
    ("name", "env_name", "settings"),
    [
        ("ppo", "CartPole-v1", {"kernels": "triton"}),
        ("ppo", "Acrobot-v1", {"kernels": "triton"}),
        ("ppo", "Pendulum-v1", {"kernels": "triton"}),
        (
            "ppo",
            "Pendulum-v1",
            {"kernels": "triton", "num_envs": 64, "num_minibatches": 4, "num_epochs": 10},
        ),
        ("a2c", "CartPole-v1", {"kernels": "triton"}),
        ("pqn", "CartPole-v1", {"kernels": "triton"}),
        ("dqn", "CartPole-v1", {"kernels": "triton"}),
        ("ppo", "CartPole-v1", {"kernels": "xla"}),
        ("dqn", "CartPole-v1", {}),
        ("td3", "Pendulum-v1", {}),
    ][: None if IS_GPU else 1],
)
def test_preset_learns_on_64_seeds(name, env_name, settings):
    agent, env, env_steps = prl.preset(name, env_name)
    agent, seed_count = agent.replace(**settings), 64
    if not IS_GPU:
        agent, env_steps, seed_count = agent.replace(**TINY_SETTINGS), 32, 1
    scores = prl.run(agent, env, env_steps, seeds=seed_count, **RUN_OPTIONS).scores
    assert np.isfinite(scores).all()
    assert np.median(scores) > (TRAINED_SCORES[env_name] if IS_GPU else UNTRAINED_SCORE)


@pytest.mark.parametrize(
    "agent",
    [
        prl.PPO(kernels="triton", num_envs=4, **({} if IS_GPU else TINY_SETTINGS)),
        prl.PPO(kernels="xla", num_envs=4),
        prl.DQN(kernels="triton", learning_starts=64, buffer_size=1000),
        prl.DQN(kernels="xla", learning_starts=64, buffer_size=1000),
    ][: None if IS_GPU else 1],
)
def test_resumed_run_matches_uninterrupted_run(agent, tmp_path):
    # Long enough on a GPU for the two runs to divide their iterations differently among loops.
    env_steps = (150 if IS_GPU else 4) * agent.steps_per_iteration
    run_args = agent, prl.make("CartPole-v1"), env_steps
    options = {"seeds": 3 if IS_GPU else 1, "eval_episodes": 0, "progress": False, "log_points": 2}
    paused = prl.run(*run_args, directory=tmp_path, max_seconds=0, **options)
    assert (paused.env_steps < env_steps).all()
    resumed, expected = (
        prl.run(*run_args, directory=tmp_path, **options),
        prl.run(*run_args, **options),
    )
    assert_close(resumed.state(0), expected.state(0), tolerance=0)


def test_run_resumes_across_device_and_cpu(tmp_path):
    agent, env = prl.PPO(num_envs=4, **TINY_SETTINGS), prl.make("CartPole-v1")
    cpu, options = jax.devices("cpu")[:1], {"extend": True, "eval_episodes": 0, **RUN_OPTIONS}
    with jax.default_matmul_precision("highest"):
        for env_steps, kernels, devices in [
            (16, "triton", None),
            (32, "auto", cpu),
            (48, "triton", None),
        ]:
            variant = agent.replace(kernels=kernels)
            resumed = prl.run(
                variant, env, env_steps, devices=devices, directory=tmp_path, **options
            )
        expected = prl.run(agent, env, 48, devices=cpu, **options)
    assert_close(resumed.state(), expected.state(), 1e-3)
