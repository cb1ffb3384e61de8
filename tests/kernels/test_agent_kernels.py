"""The kernels of A2C, PQN and DQN against their XLA paths."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.kernel_comparison import (
    ADAM,
    assert_paths_match,
    make_short_episode_env,
    run_both_paths,
)
from helpers.probes import assert_config_error

import purejaxrl as prl
from purejaxrl.kernels import selection, tuning

KEY = jax.random.key(0)
IS_CPU = jax.default_backend() == "cpu"
CART_POLE = make_short_episode_env("CartPole-v1")
SETTINGS = {"num_envs": 3, "num_steps": 6, "torso": prl.MLP((16,), "relu"), "optimizer": ADAM}
# Half of the actions are greedy, and the warm-up ends in the first of the two iterations.
Q_SETTINGS = SETTINGS | {"exploration_fraction": 1.0}
DQN_SETTINGS = Q_SETTINGS | {"buffer_size": 64, "batch_size": 10, "learning_starts": 8}
SMALL_AGENTS = {
    "A2C": prl.A2C(**SETTINGS),
    "PQN": prl.PQN(**Q_SETTINGS, num_epochs=1, num_minibatches=2),
    "DQN": prl.DQN(**DQN_SETTINGS),
}
A2C, PQN, DQN = SMALL_AGENTS.values()
ON_POLICY_KERNELS, DQN_KERNELS = {"rollout", "forward", "update"}, {"rollout", "update"}


class MunchausenDQN(prl.DQN):
    """Applies the target network to two inputs. The first depends on the rest of its minibatch."""

    def compute_targets(self, env, state, batch):
        q_values = self.build_policy(env, state, state.target_params).compute_q_values
        observation = batch.view.observation - batch.view.observation.mean(axis=0, keepdims=True)
        log_policy = jax.nn.log_softmax(q_values(batch.view.replace(observation=observation)))
        reward = batch.reward + prl.ops.at_actions(log_policy, batch.action).clip(-1)
        next_value = jax.nn.logsumexp(q_values(batch.final_view), axis=1)
        return prl.ops.td_targets(reward, next_value, batch.terminated, batch.discount)


class ShiftedA2C(prl.A2C):
    def compute_targets(self, env, state, batch):
        targets = super().compute_targets(env, state, batch)
        return targets._replace(advantage=targets.advantage - targets.advantage.mean())

    def compute_loss(self, env, state, inputs):
        losses, metrics = super().compute_loss(env, state, inputs)
        return losses + jnp.abs(inputs.outputs.value), metrics | {"max_loss": losses.max()}


def create_layerwise_optimizer(learning_rate):
    return optax.chain(optax.clip_by_block_rms(1e-3), ADAM(learning_rate))


# Each case is an agent, an environment, and the kernels that they are expected to use.
CASES = {
    "A2C, overridden methods, Box actions, recorded workers": (
        ShiftedA2C(**SETTINGS, recorded_workers=(1,), record_steps=12),
        probes.BOX_CHOICE,
        ON_POLICY_KERNELS,
    ),
    "PQN, padded layers, dueling, softmax exploration": (
        PQN.replace(torso=prl.MLP((20, 16), "gelu"), dueling=True, exploration="softmax"),
        CART_POLE,
        ON_POLICY_KERNELS,
    ),
    "DQN, overridden targets, accumulation over two tiles, layerwise optimizer": (
        MunchausenDQN(**DQN_SETTINGS).replace(
            batch_size=35,
            num_updates=2,
            accumulate_batches=2,
            prioritized=True,
            optimizer=create_layerwise_optimizer,
        ),
        probes.DISCRETE_CHOICE,
        {"rollout", "gradient"},
    ),
}
# The interpreter is too slow to run these in CI.
GPU_CASES = {
    "A2C, exploring workers": (
        A2C.replace(exploring_workers=(0,), shared_torso=True),
        probes.DISCRETE_CHOICE,
        {"forward", "update"},
    ),
    "DQN, linear network, no target network, several tiles": (
        DQN.replace(
            torso=prl.MLP(()),
            target_network=False,
            prioritized=True,
            batch_size=50,
            accumulate_batches=3,
        ),
        CART_POLE,
        DQN_KERNELS,
    ),
    "DQN on Breakout, n-step, not double, layer normalisation": (
        DQN.replace(
            torso=prl.MLP((64,), "relu", layer_norm=True),
            n_step=3,
            double=False,
            num_updates=3,
            target_period=2,
        ),
        make_short_episode_env("Breakout-MinAtar"),
        {"gradient", "optimizer"},
    ),
}


@pytest.mark.parametrize("case", CASES if IS_CPU else CASES | GPU_CASES)
def test_kernels_match_xla(case, get_used_kernels):
    agent, env, expected_kernels = (CASES | GPU_CASES)[case]
    assert_paths_match(*jax.jit(run_both_paths)(agent, env, KEY))
    assert get_used_kernels() == expected_kernels


class VariableWarmupDQN(prl.DQN):
    warmup_steps: int = prl.fields.count(1)

    def init(self, env, key):
        return super().init(env, key).replace(warmup_steps_remaining=self.warmup_steps)


def test_dqn_kernels_match_xla_under_vmap_during_and_after_warmup(monkeypatch, get_used_kernels):
    monkeypatch.setattr(tuning, "MAX_MERGED_INPUT_SIZE", 0)  # as with many seeds
    agent = VariableWarmupDQN(**DQN_SETTINGS, prioritized=True, dueling=True, loss="huber")
    # The target network changes between the two gradient steps of the second iteration.
    agent = agent.replace(num_updates=2, target_period=3, target_tau=0.5, learning_rate=0.05)

    def run_point(key, warmup_steps):
        return run_both_paths(agent.replace(warmup_steps=warmup_steps), probes.MASKED, key)

    actual, expected = jax.jit(jax.vmap(run_point))(jax.random.split(KEY), np.int32([1000, 1]))
    assert_paths_match(actual, expected)
    assert get_used_kernels() == DQN_KERNELS
    warmup_change, change = actual["parameter change"]["action_head"]["bias"]
    assert change.any()
    assert not warmup_change.any()


def create_dqn(compute_term):
    """Returns a DQN that adds `compute_term(compute_values, state, batch)` to its targets."""

    class CustomDQN(prl.DQN):
        def compute_targets(self, env, state, batch):
            def compute_values(params, observation):
                view = batch.view.replace(observation=observation)
                return self.build_policy(env, state, params).compute_q_values(view)[:, 0]

            return batch.reward + compute_term(compute_values, state, batch.view.observation)

    return CustomDQN(**DQN_SETTINGS)


# Each maps the expected message to a function of `compute_values`, the state and the observations.
UNSUPPORTED_TARGET_TERMS = {
    "step count of the training state": lambda _, state, x: state.steps_since_target_update,
    "depends on the rest of its minibatch": lambda f, state, x: f(state.params, x).mean(),
    "parameters other than the agent's own": lambda f, state, x: f(
        state.params | {"action_head": state.target_params["action_head"]}, x
    ),
    "input of the network depends on a parameter": lambda f, state, x: f(
        state.target_params, x + f(state.params, x)[:, None]
    ),
    "one row per example": lambda f, state, x: f(state.params, jnp.vstack([x, x]))[: len(x)],
    "applied 5 times": lambda f, state, x: sum(f(state.params, x + i) for i in range(5)),
    "inside vmap, a loop": lambda f, state, x: jax.lax.map(
        lambda x: f(state.params, x), jnp.stack([x, -x])
    )[1],
}


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        *((create_dqn(term), message) for message, term in UNSUPPORTED_TARGET_TERMS.items()),
        (PQN.replace(memory=prl.GRU(4), num_minibatches=1), "memory=GRU is a recurrent layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_triton_rejects_unsupported_agent_before_compiling(agent, message):
    with assert_config_error(f'kernels="triton" cannot be used: .*{message}'):
        prl.train(agent.replace(kernels="triton"), CART_POLE, KEY, 100)


@pytest.mark.skipif(not IS_CPU, reason="it mocks a GPU")
@pytest.mark.parametrize("name", SMALL_AGENTS)
@pytest.mark.parametrize("compute_capability", [8.6, 9.0])
def test_auto_uses_kernels_only_on_verified_device_and_lowers_for_cpu(
    name, compute_capability, get_used_kernels
):
    agent = SMALL_AGENTS[name].validate(CART_POLE)
    state = jax.eval_shape(agent.init, CART_POLE, KEY)
    with (
        mock.patch.object(selection, "VERIFIED_COMPUTE_CAPABILITIES", (9.0,)),
        mock.patch.object(selection, "get_compute_capability", return_value=compute_capability),
    ):
        traced = jax.jit(lambda state: agent.step(CART_POLE, state)).trace(state)
    agent_kernels = DQN_KERNELS if name == "DQN" else ON_POLICY_KERNELS
    assert get_used_kernels() == (agent_kernels if compute_capability == 9.0 else set())
    assert "callback" not in traced.lower(lowering_platforms=("cpu",)).as_text()
