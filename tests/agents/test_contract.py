"""The behaviour that every single-player agent must have.

A new agent needs a row in `ACTION_SPACES`, and one in `AGENTS` with settings that learn the probes
within `ENV_STEPS`. Tests that differ only in traced fields, environment parameters or the budget
share a compiled program, and conftest.py orders them by agent.
"""

import dataclasses
import functools
import re

import jax
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.agent_methods import index_tree, infer_state_shapes, init_state
from helpers.probes import assert_close, assert_config_error, make_observation, record_compilations
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import purejaxrl as prl
from purejaxrl import agents
from purejaxrl._jax.compilation import iterate_equations
from purejaxrl.envs import Box, Discrete
from purejaxrl.training import init_state_and_policy, run_iteration

KEY = jax.random.key(0)
GAMMA, ENV_STEPS, GPU_ITERATION_COUNT = 0.8, 40_000, 6
HOST_CALL_OR_FLOAT64 = r"callback|infeed|outfeed|lapack|[<x]f64"

ACTION_SPACES = {
    prl.PPO: (Discrete, Box),
    prl.A2C: (Discrete, Box),
    prl.A3C: (Discrete, Box),
    prl.Reinforce: (Discrete, Box),
    prl.DQN: (Discrete,),
    prl.C51: (Discrete,),
    prl.PQN: (Discrete,),
    prl.QLearning: (Discrete,),
    prl.DDPG: (Box,),
    prl.TD3: (Box,),
    prl.SAC: (Box,),
}

SMALL = {"gamma": GAMMA, "num_envs": 16, "num_steps": 8, "torso": prl.MLP((16,))}
PPO = SMALL | {"learning_rate": 3e-3, "num_epochs": 2, "num_minibatches": 2}
PPO_OPTIONS = {
    "policy_loss": "kl",
    "normalize_observations": True,
    "normalize_rewards": True,
    "shared_torso": True,
    "critic_learning_rate": 5e-3,
    "max_kl": 0.1,
    "value_clip_eps": 1,
}
SGD = SMALL | {"optimizer": optax.sgd, "learning_rate": 0.1}
RECURRENT = SMALL | {
    "memory": prl.GRU(8),
    "num_envs": 4,
    "learning_rate": 3e-4,
    "state_dependent_std": True,
}
# Epsilon is constant, so that resuming with a new budget changes no schedule.
TABULAR = {"gamma": GAMMA, "num_envs": 16, "num_steps": 4, "epsilon_start": 0.3, "epsilon_end": 0.3}
Q_NETWORK = TABULAR | {"torso": prl.MLP((16,)), "learning_rate": 1e-2}
REPLAY = Q_NETWORK | {"buffer_size": 1000, "learning_starts": 128, "target_period": 4}
PRIORITIZED = {"prioritized": True, "importance_exponent": 1}
CONTINUOUS = SMALL | {
    "num_steps": 4,
    "buffer_size": 4000,
    "learning_starts": 128,
    "batch_size": 64,
    "num_updates": 3,
    "learning_rate": 5e-4,
    "critic_learning_rate": 5e-3,
    "target_tau": 0.2,
    "torso": prl.MLP((32,), "silu"),
}

AGENTS = {
    "ppo": prl.PPO(**PPO),
    "ppo-kl": prl.PPO(**PPO, **PPO_OPTIONS),
    "a2c": prl.A2C(**SGD),
    "a3c-gru": prl.A3C(**RECURRENT, shared_torso=True, recorded_workers=(1,)),
    "reinforce": prl.Reinforce(**SGD),
    "dqn": prl.DQN(**REPLAY, normalize_observations=True),
    "c51": prl.C51(
        **REPLAY, **PRIORITIZED, n_step=2, dueling=True, v_min=-2, v_max=6, num_atoms=17
    ),
    "pqn": prl.PQN(**Q_NETWORK, num_epochs=1, num_minibatches=2, q_lambda=0.3),
    "qlearning": prl.QLearning(**TABULAR),
    "ddpg": prl.DDPG(**CONTINUOUS, **PRIORITIZED, exploration_noise=0.4),
    "td3": prl.TD3(**CONTINUOUS, exploration_noise=0.4, normalize_observations=True, n_step=2),
    # At this temperature the entropy bonus adds nothing measurable to the values.
    "sac": prl.SAC(**CONTINUOUS, temperature=5e-3, learn_temperature=False),
}
DISCRETE_AGENTS = [name for name in AGENTS if Discrete in ACTION_SPACES[type(AGENTS[name])]]
BOX_AGENTS = [name for name in AGENTS if Box in ACTION_SPACES[type(AGENTS[name])]]
AGENT_ENV_PAIRS = [
    *(pytest.param(name, probes.BOX_CHOICE, id=f"{name}-box") for name in BOX_AGENTS),
    *(pytest.param(name, probes.MASKED, id=f"{name}-pytree") for name in AGENTS),
]
UNSUPPORTED_PAIRS = [
    pytest.param(agent_type, env, id=agent_type.__name__)
    for agent_type, space_types in ACTION_SPACES.items()
    for env in (probes.DISCRETE_CHOICE, probes.BOX_CHOICE)
    if not isinstance(env.action_space, space_types)
]
# Each is (seed, gamma, skill). There are enough for a batch on each of two devices.
RUNS = [(0, 0.5, 1.0), (1, 0.9, 3.0), (2, 0.7, 2.0), (3, 0.6, 4.0)]
BOX_SIMULATORS = {probes.PROBE: probes.BOX_PROBE, probes.MASKED_PROBE: probes.TREE_PROBE}


@pytest.fixture
def agent(request):
    return AGENTS[request.param]


def parametrize_agents(names=AGENTS):
    return pytest.mark.parametrize("agent", names, indirect=True)


def adapt_env_to_agent(agent, env):
    """Returns `env` with `Box` actions or boolean observations, if `agent` requires them."""
    if Discrete not in ACTION_SPACES[type(agent)] and env.simulator in BOX_SIMULATORS:
        simulator, is_terminal = BOX_SIMULATORS[env.simulator], env.truncation_is_terminal
        env = prl.make(simulator, env.params, truncation_is_terminal=is_terminal)
    if isinstance(agent, prl.QLearning):
        leaves = tuple(
            leaf if leaf.categories else dataclasses.replace(leaf, dtype=bool)
            for leaf in env.observation_space.leaves
        )
        space = dataclasses.replace(env.observation_space, leaves=leaves)
        env = dataclasses.replace(env, observation_space=space)
    return env


def train_agent(agent, env, key=KEY, iteration_count=None, state=None):
    env_steps = iteration_count * agent.steps_per_iteration if iteration_count else ENV_STEPS
    env = adapt_env_to_agent(agent, env)
    return prl.train(agent, env, key, env_steps, state=state, log_points=2, allow_unused=True)


def train_from_initial_state(agent, env, key=KEY, iteration_count=None):
    """Equals `train_agent`, but shares its program with the calls that resume from a state."""
    init_key, _ = jax.random.split(key)
    state = init_state(agent, adapt_env_to_agent(agent, env), init_key)
    return train_agent(agent, env, key, iteration_count, state)


def train_four_iterations(agent, env, key, train=train_agent):
    result = train(agent, env, key, iteration_count=4)
    return result.state, result.metrics


def test_contract_tables_cover_every_single_player_agent():
    expected = {agent_type for agent_type in agents.AGENTS.values() if not agent_type.plays_games}
    assert set(ACTION_SPACES) == set(map(type, AGENTS.values())) == expected


@pytest.mark.parametrize(("agent_type", "env"), UNSUPPORTED_PAIRS)
def test_train_rejects_unsupported_action_space(agent_type, env):
    (space_type,) = ACTION_SPACES[agent_type]
    with assert_config_error(f"{agent_type.__name__} needs a {space_type.__name__} action_space"):
        prl.train(agent_type(), env, KEY, ENV_STEPS)


@pytest.mark.parametrize(
    ("env", "observations", "expected"),
    [
        # An observation is the pair (sign, started).
        (probes.CONSTANT_REWARD, [(1, False), (-1, False)], [1, 1]),
        (probes.OBSERVED_REWARD, [(1, False), (-1, False)], [1, -1]),
        (probes.DELAYED_REWARD, [(1, False), (1, True)], [GAMMA, 1]),
        (probes.TIME_LIMIT, [(1, False), (1, True)], [-1 + GAMMA / (1 - GAMMA), 1 / (1 - GAMMA)]),
        (
            prl.make(probes.TIME_LIMIT, truncation_is_terminal=True),
            [(1, False), (1, True)],
            [GAMMA - 1, 1],
        ),
    ],
    ids=["constant", "observed", "delayed", "truncation", "terminal-truncation"],
)
@parametrize_agents()
def test_agent_learns_true_values(agent, env, observations, expected):
    if env is probes.TIME_LIMIT and getattr(agent, "memory", None):
        # A hidden state would identify the final observation, whose value is never trained.
        agent = agent.replace(memory=None)
    policy = train_agent(agent, env).policy
    _, memory = policy.act(make_observation())
    values = [
        policy.value(make_observation(sign, started), memory=memory if started else None)
        for sign, started in observations
    ]
    assert_allclose(values, expected, rtol=0.03, atol=0.05)


@parametrize_agents(DISCRETE_AGENTS)
def test_agent_learns_best_discrete_action(agent):
    policy = train_agent(agent, probes.DISCRETE_CHOICE).policy
    assert [int(policy.act(make_observation(sign))[0]) for sign in (-1, 1)] == [0, 1]
    assert_allclose(policy.value(make_observation()), 1, atol=0.08)


@parametrize_agents(BOX_AGENTS)
def test_agent_learns_best_box_action(agent):
    policy = train_agent(agent, probes.BOX_CHOICE).policy
    actions = [policy.act(make_observation(sign))[0] for sign in (-1, 1)]
    assert_allclose(actions, [[1, 0.5], [3, 0.5]], atol=0.15)


@parametrize_agents(DISCRETE_AGENTS)
def test_agent_learns_from_pytree_observations_with_action_mask(agent):
    result = train_from_initial_state(agent, probes.MASKED)
    assert (np.asarray(prl.evaluate(result.policy, probes.MASKED, KEY)) == 4).all()
    assert all(np.isfinite(values).all() for values in result.metrics.values())


@parametrize_agents(DISCRETE_AGENTS)
def test_agent_never_takes_illegal_action(agent):
    result = train_from_initial_state(agent, probes.MASKED, iteration_count=2)
    assert np.asarray(result.metrics["episode_return"]).min() >= 0
    for sample in (False, True):
        assert np.asarray(prl.evaluate(result.policy, probes.MASKED, KEY, sample=sample)).min() >= 0


@parametrize_agents()
def test_train_reuses_program_for_new_coefficients_env_params_and_budget(agent):
    for _ in range(2):  # the call after a compilation may evict the program and compile it again
        before = train_from_initial_state(agent, probes.MASKED, iteration_count=2)
    changed_agent = jax.tree.map(lambda value: value if value == 1 else value / 2, agent)
    env, key = prl.make(probes.MASKED, skill=10, length=500), jax.random.key(1)
    with record_compilations() as program_names:
        after = train_from_initial_state(changed_agent.replace(gamma=1), env, key, 4)
    assert program_names == []
    old_returns, new_returns = (np.asarray(x.metrics["episode_return"]) for x in (before, after))
    assert new_returns.min() > old_returns.max()


@parametrize_agents()
def test_resumed_training_matches_uninterrupted_training(agent):
    resume = functools.partial(train_agent, agent, probes.MASKED)
    initial_state = train_from_initial_state(agent, probes.MASKED, iteration_count=2).state
    expected = resume(iteration_count=40, state=initial_state).state
    paused_state = resume(iteration_count=3, state=initial_state).state
    assert_close(resume(iteration_count=37, state=paused_state).state, expected, tolerance=0)


def train_run(agent, seed, gamma, skill, train=train_agent):
    """Trains with a seed, a coefficient and an environment parameter, which may all be traced."""
    env = prl.make(probes.MASKED, skill=skill)
    return train_four_iterations(agent.replace(gamma=gamma), env, jax.random.key(seed), train)


def stack_runs(runs):
    return [np.array(column) for column in zip(*runs, strict=True)]


def shard_and_vmap(function):
    mesh, spec = Mesh(jax.devices()[:2], "run"), PartitionSpec("run")
    return jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec)


@parametrize_agents()
def test_train_under_vmap_adds_run_axis_to_every_shape_and_dtype(agent):
    train = functools.partial(train_run, agent)
    actual = jax.eval_shape(jax.vmap(train), *stack_runs(RUNS))
    expected = jax.eval_shape(train, *RUNS[0])
    assert [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(actual)] == [
        ((len(RUNS), *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(expected)
    ]


# One agent of each family. C51 and TD3 are also the agents with a custom batching rule.
@pytest.mark.parametrize(
    ("agent", "transform"),
    [
        ("ppo-kl", shard_and_vmap),
        ("a3c-gru", shard_and_vmap),
        ("c51", shard_and_vmap),
        ("qlearning", shard_and_vmap),
        ("sac", shard_and_vmap),
        ("td3", jax.vmap),
    ],
    indirect=["agent"],
)
def test_train_under_vmap_and_shard_map_matches_separate_runs(agent, transform):
    train = functools.partial(train_run, agent)
    batched_results = probes.to_numpy(jax.jit(transform(train))(*stack_runs(RUNS)))
    for index, run in enumerate(RUNS):
        expected = train(*run, train=train_from_initial_state)
        assert_close(index_tree(batched_results, index), expected, 1e-3)


@parametrize_agents()
def test_agent_accepts_in_axes_placeholders(agent):
    in_axes = jax.tree.map(lambda _: None, agent).replace(gamma=0)
    env, gammas = adapt_env_to_agent(agent, probes.MASKED), np.float32([0.5, 0.9, 1.0])
    get_gammas = jax.vmap(lambda agent: agent.validate(env).gamma, [in_axes])
    assert_allclose(get_gammas(agent.replace(gamma=gammas)), gammas)


@pytest.mark.parametrize(("agent", "env"), AGENT_ENV_PAIRS, indirect=["agent"])
def test_step_preserves_shape_and_dtype(agent, env):
    def list_array_types(state):
        return [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(state)]

    env = adapt_env_to_agent(agent, env)
    before = infer_state_shapes(agent, env)
    after, _ = run_iteration.eval_shape(agent.validate(env), env, before)
    assert list_array_types(after) == list_array_types(before)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(before))


@pytest.mark.parametrize(("agent", "env"), AGENT_ENV_PAIRS, indirect=["agent"])
def test_train_lowers_for_accelerators_without_host_calls_or_float64(agent, env):
    traced = jax.jit(train_four_iterations).trace(agent, env, KEY)
    program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in program
    assert not re.findall(HOST_CALL_OR_FLOAT64, program)


@pytest.mark.parametrize("name", agents.AGENTS)
def test_default_agent_lowers_for_accelerators(name):
    agent = agents.AGENTS[name]()
    env_name = "Pendulum-v1" if ACTION_SPACES.get(type(agent)) == (Box,) else "CartPole-v1"
    env = prl.make({"alphazero": "othello-4x4", "qlearning": "CliffWalking-v0"}.get(name, env_name))
    agent = agent.validate(env)
    state, _ = init_state_and_policy.eval_shape(agent, env)
    lowered = run_iteration.trace(agent, env, state).lower(lowering_platforms=("cuda", "tpu"))
    assert not re.findall(HOST_CALL_OR_FLOAT64, lowered.as_text())


def trace_gpu_iterations(agent):
    """Traces the iterations of `train` for a GPU, without its cached traces for this platform."""
    env = adapt_env_to_agent(agent, probes.MASKED)
    agent = agent.validate(env)

    def run_iterations(key):
        init_key, run_key = jax.random.split(key)
        state = agent.init(env, init_key).replace(
            key=run_key, horizon=np.int32(GPU_ITERATION_COUNT)
        )
        state, _ = jax.lax.scan(
            lambda state, _: agent.step(env, state), state, length=GPU_ITERATION_COUNT
        )
        return state

    with probes.use_target_platform("gpu"):
        return jax.jit(run_iterations).trace(KEY)


@parametrize_agents()
def test_gpu_form_has_no_host_synchronization(agent):
    primitive_names = [
        equation.primitive.name
        for equation in iterate_equations(trace_gpu_iterations(agent).jaxpr)
        if not equation.params.get("branches_platforms")
    ]
    assert "while" not in primitive_names
    # C51's transfer to a new support is too expensive to compute and discard in every iteration.
    assert primitive_names.count("cond") == isinstance(agent, prl.C51)


# Together these two have every operation that is traced differently for a GPU.
@parametrize_agents(["ppo-kl", "td3"])
def test_gpu_form_matches_cpu_form(agent):
    expected = train_from_initial_state(agent, probes.MASKED, KEY, GPU_ITERATION_COUNT).state
    assert_close(trace_gpu_iterations(agent).lower().compile()(KEY), expected, 1e-3)
