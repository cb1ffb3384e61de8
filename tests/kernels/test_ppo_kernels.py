"""PPO's kernels against its XLA path: compiled on a GPU, and in Triton's interpreter elsewhere."""

import functools
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import probes
from helpers.kernel_comparison import (
    ADAM,
    TOLERANCE,
    assert_paths_match,
    make_short_episode_env,
    run_both_paths,
)
from helpers.probes import assert_close, assert_config_error
from jax.tree_util import Partial

import purejaxrl as prl
from purejaxrl.kernels import selection, tuning
from purejaxrl.policies.actor_critic import ActorCriticPolicy

KEY = jax.random.key(0)
SIZES = {"num_envs": 3, "num_steps": 14, "num_epochs": 1, "num_minibatches": 2}
SMALL_PPO = prl.PPO(**SIZES, torso=prl.MLP((16,)), optimizer=ADAM)
CART_POLE = prl.make("CartPole-v1", max_steps_in_episode=5)
ALL_KERNELS = {"rollout", "forward", "update"}
IS_CPU = jax.default_backend() == "cpu"


def compute_penalized_loss(terms, weight):
    penalty = jax.nn.softplus(terms.log_ratio) * (1 - terms.progress)
    return prl.clipped_loss(terms) + weight * penalty, {"penalty": penalty, "weight": weight}


class RandomWalk(probes.Probe):
    """Samples inside a branch, so its random numbers cannot be computed in advance."""

    def step_env(self, key, state, action, params):
        noise = jax.lax.cond(action > 0, jax.random.normal, jax.random.uniform, key)
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation, state, reward + noise, *rest


class SortingProbe(probes.Probe):
    def compute_score(self, state, action):
        return jnp.sort(jnp.stack([action, state.cue]))[0]


class GreedyPolicy(ActorCriticPolicy):
    def sample_actions(self, views, key):
        logits = self.forward(views).action_outputs
        return logits.argmax(axis=-1), logits, None


class GreedyPPO(prl.PPO, kw_only=True):
    def build_policy(self, env, state, params):
        return GreedyPolicy(**vars(super().build_policy(env, state, params)))


# Each case is an agent, an environment, and the kernels that they are expected to use.
CASES = {
    "CartPole": (prl.PPO(**SIZES, value_clip_eps=0.2), CART_POLE, ALL_KERNELS),
    "Acrobot, padded layers, KL penalty": (
        SMALL_PPO.replace(torso=prl.MLP((20, 33, 8), "gelu"), policy_loss="kl", max_grad_norm=None),
        make_short_episode_env("Acrobot-v1"),
        ALL_KERNELS,
    ),
    "MountainCar, linear actor, AdamW": (
        SMALL_PPO.replace(
            torso=prl.MLP(()), critic_torso=prl.MLP((16,), "relu"), optimizer=optax.adamw
        ),
        make_short_episode_env("MountainCar-v0"),
        ALL_KERNELS,
    ),
    "Pendulum, normalised, annealed": (
        SMALL_PPO.replace(
            normalize_observations=True, normalize_rewards=True, anneal_learning_rate=True
        ),
        make_short_episode_env("Pendulum-v1"),
        ALL_KERNELS,
    ),
    "MountainCarContinuous, shared torso, two learning rates": (
        SMALL_PPO.replace(shared_torso=True, state_dependent_std=True, critic_learning_rate=0.01),
        make_short_episode_env("MountainCarContinuous-v0"),
        ALL_KERNELS,
    ),
    "masks, pytree observations, custom loss": (
        SMALL_PPO.replace(policy_loss=Partial(compute_penalized_loss, weight=0.5)),
        probes.MASKED,
        ALL_KERNELS,
    ),
    "max_kl, two Box actions, injected hyperparameters": (
        SMALL_PPO.replace(
            max_kl=1e-4,
            num_epochs=2,
            learning_rate=0.1,
            optimizer=optax.inject_hyperparams(optax.sgd),
        ),
        probes.BOX_CHOICE,
        ALL_KERNELS,
    ),
    "several partial tiles, random branch": (
        SMALL_PPO.replace(num_envs=35, num_steps=4, shared_torso=True),
        prl.make(RandomWalk(), skill=1.0),
        ALL_KERNELS,
    ),
    "one row, custom activation": (
        SMALL_PPO.replace(
            num_envs=1,
            num_steps=2,
            torso=prl.MLP((5,), lambda x: jnp.log(jnp.abs(x - 3)) / x.shape[-1]),
        ),
        CART_POLE,
        ALL_KERNELS,
    ),
    "large minibatch": (
        SMALL_PPO.replace(num_envs=15, num_steps=35, num_minibatches=1),
        make_short_episode_env("Pendulum-v1"),
        {"rollout", "forward", "gradient", "optimizer"},
    ),
    "layerwise optimizer, untranslatable environment": (
        SMALL_PPO.replace(
            optimizer=lambda learning_rate: optax.chain(
                optax.clip_by_block_rms(1e-3), ADAM(learning_rate)
            )
        ),
        prl.make(SortingProbe(), skill=1.0),
        {"forward", "gradient"},
    ),
    "overridden action selection": (
        GreedyPPO(**SIZES, torso=SMALL_PPO.torso, optimizer=ADAM),
        CART_POLE,
        {"forward", "update"},
    ),
    "Breakout": (
        SMALL_PPO.replace(torso=prl.MLP((64,), "relu"), num_envs=10),
        make_short_episode_env("Breakout-MinAtar"),
        {"forward", "gradient", "optimizer"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_kernels_match_xla(case, get_used_kernels):
    agent, env, expected_kernels = CASES[case]
    assert_paths_match(*jax.jit(run_both_paths)(agent, env, KEY))
    assert get_used_kernels() == expected_kernels


def test_gradient_kernel_sums_several_tiles_in_each_program(monkeypatch, get_used_kernels):
    monkeypatch.setattr(tuning, "MAX_UPDATE_BATCH_SIZE", 0)
    monkeypatch.setattr(tuning, "MAX_GRADIENT_PROGRAMS", 2)
    agent = SMALL_PPO.replace(num_envs=50, num_steps=4, num_minibatches=1)
    assert_paths_match(*jax.jit(run_both_paths)(agent, probes.BOX_CHOICE, KEY))
    assert "gradient" in get_used_kernels()


def test_kernels_match_xla_under_nested_vmap_of_swept_values(get_used_kernels):
    def run_point(key, learning_rate, clip_eps, gravity):
        agent = SMALL_PPO.replace(num_steps=4, learning_rate=learning_rate, clip_eps=clip_eps)
        return run_both_paths(agent, prl.make(CART_POLE, gravity=gravity), key)

    run_grid = jax.vmap(jax.vmap(run_point, (0, None, None, None)), (None, 0, 0, 0))
    swept_values = np.float32([[1e-2, 1e-3], [1e-3, 0.2], [5, 50]])
    assert_paths_match(*jax.jit(run_grid)(jax.random.split(KEY, 2), *swept_values))
    assert get_used_kernels() == ALL_KERNELS


def test_kernels_match_xla_inside_shard_map(get_used_kernels):
    run_seeds = jax.vmap(
        functools.partial(run_both_paths, SMALL_PPO.replace(num_steps=4), CART_POLE)
    )
    mesh, partition_spec = jax.sharding.Mesh(jax.devices()[:2], "seeds"), jax.P("seeds")
    run_sharded = jax.shard_map(
        run_seeds, mesh=mesh, in_specs=partition_spec, out_specs=partition_spec, check_vma=False
    )
    assert_paths_match(*jax.jit(run_sharded)(jax.random.split(KEY, mesh.size)))
    assert get_used_kernels() == ALL_KERNELS


def test_run_directory_is_independent_of_kernels(tmp_path):
    def run_steps(kernels, env_steps, name):
        agent, options = SMALL_PPO.replace(kernels=kernels), {"eval_episodes": 0, "progress": False}
        return prl.run(
            agent, CART_POLE, env_steps, directory=tmp_path / name, extend=True, **options
        )

    run_steps("triton", 42, "resumed")
    assert "kernels" not in (tmp_path / "resumed" / "run.json").read_text()
    assert prl.load(tmp_path / "resumed").setup().agent.kernels == "auto"
    resumed, expected = run_steps("xla", 84, "resumed"), run_steps("xla", 84, "uninterrupted")
    assert_close(resumed.state(), expected.state(), TOLERANCE)


def standardize_advantages(terms):
    return prl.clipped_loss(terms.replace(advantage=terms.advantage - terms.advantage.mean()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": prl.GRU(4), "num_envs": 2}, "memory=GRU is a recurrent layer"),
        ({"critic_torso": prl.ResMLP(8)}, "critic_torso is a ResMLP, not a prl.MLP"),
        ({"torso": prl.MLP((256,))}, r"torso has sizes=\(256,\), and the limit"),
        ({"torso": prl.MLP((64,) * 8)}, "torso has 8 layers, and the limit is 4"),
        ({"torso": prl.MLP((8,), jax.nn.glu)}, "activation of torso, tracing it row by row fails"),
        ({"torso": prl.MLP((8, 4), lambda x: x / x.shape[-1])}, "depends on the shape"),
        (
            {"policy_loss": lambda terms: terms.kl * (jnp.arange(len(terms.kl)) < 4)},
            "depends on its index",
        ),
        (
            {"policy_loss": lambda terms: terms.kl * (np.arange(len(terms.kl)) < 4)},
            "depends on its index",
        ),
        (
            {"policy_loss": lambda terms: terms.kl.reshape(-1, 7).ravel()},
            "row by row fails with TypeError",
        ),
        ({"torso": prl.MLP(dtype="bfloat16")}, "dtype='bfloat16'"),
        ({"torso": prl.MLP(activation=jax.nn.softmax)}, "activation of torso, .* not elementwise"),
        ({"policy_loss": standardize_advantages}, "depends on the rest of its minibatch"),
        ({"policy_loss": lambda terms: terms.kl.at[:4].multiply(2.0)}, "depends on its index"),
        (
            {"policy_loss": lambda terms: -terms.kl if len(terms.kl) > 8 else terms.kl},
            "size of its minibatch",
        ),
        ({"policy_loss": lambda terms: terms.kl.cumsum()}, "depends on the rest of its minibatch"),
        (
            {"policy_loss": lambda terms: terms.kl * len(terms.kl)},
            "depends on the rest of its minibatch",
        ),
        (
            {"policy_loss": lambda terms: (terms.kl, {"top": terms.kl.max()})},
            "loss/top of one example",
        ),
        ({"policy_loss": lambda terms: jax.lax.lgamma(terms.entropy)}, "primitive lgamma"),
    ],
)
def test_triton_rejects_unsupported_setting_before_compiling(settings, message):
    with assert_config_error(f'kernels="triton" cannot be used: .*{message}'):
        prl.train(SMALL_PPO.replace(kernels="triton", **settings), CART_POLE, KEY, 100)


def test_triton_rejects_data_parallel_before_writing(tmp_path):
    with assert_config_error("cannot be used with data_parallel"):
        prl.run(
            SMALL_PPO.replace(kernels="triton"),
            CART_POLE,
            100,
            data_parallel=True,
            directory=tmp_path,
        )
    assert not list(tmp_path.iterdir())


def test_triton_rejects_cpu_device(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    agent = SMALL_PPO.replace(kernels="Triton", num_steps=6)
    with assert_config_error("needs an NVIDIA GPU .* the device is cpu"):
        prl.run(agent, CART_POLE, 100, devices=jax.devices("cpu")[:1])


@pytest.mark.skipif(not IS_CPU, reason="it mocks a GPU")
@pytest.mark.parametrize(
    ("compute_capability", "settings", "expected_kernels"),
    [
        (9.0, {}, ALL_KERNELS),
        (8.6, {}, set()),
        (9.0, {"kernels": "xla"}, set()),
        (9.0, {"torso": prl.MLP(dtype="bfloat16")}, set()),
        (9.0, {"policy_loss": standardize_advantages}, {"rollout", "forward"}),
    ],
)
def test_auto_uses_kernels_only_on_verified_devices(
    compute_capability, settings, expected_kernels, get_used_kernels
):
    agent = SMALL_PPO.replace(**settings).validate(CART_POLE)
    state = jax.eval_shape(jax.vmap(agent.init, (None, 0)), CART_POLE, jax.random.split(KEY))
    with (
        mock.patch.object(selection, "VERIFIED_COMPUTE_CAPABILITIES", (9.0,)),
        mock.patch.object(selection, "get_compute_capability", return_value=compute_capability),
    ):
        traced = jax.jit(jax.vmap(lambda state: agent.step(CART_POLE, state))).trace(state)
    assert get_used_kernels() == expected_kernels
    assert "callback" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.skipif(not IS_CPU, reason="a GPU may use the kernels")
def test_default_training_does_not_import_triton():
    script = (
        "import sys, jax, purejaxrl as prl; env = prl.make('CartPole-v1'); agent = prl.PPO(); "
        "jax.eval_shape(lambda: agent.step(env, agent.init(env, jax.random.key(0)))); "
        "print('triton' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
