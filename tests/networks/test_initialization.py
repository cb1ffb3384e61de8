import subprocess
import sys

import flax.linen as nn
import jax
import pytest
from helpers import probes
from helpers.probes import assert_config_error

import purejaxrl as prl


class StochasticTorso(nn.Module):
    def __call__(self, observations):
        return observations + jax.random.normal(self.make_rng("noise"), observations.shape)


class StatefulTorso(nn.Module):
    @nn.compact
    def __call__(self, observations):
        return observations + self.variable("calls", "count", lambda: 0.0).value


class RankOneTorso(nn.Module):
    def __call__(self, observations):
        return observations.sum(axis=1)


class ExtraArgumentTorso(nn.Module):
    def __call__(self, observations, train):
        return observations


@pytest.mark.parametrize(
    ("field", "torso", "message"),
    [
        ("torso", nn.BatchNorm(use_running_average=True), "torso must be stateless.*BatchNorm"),
        (
            "torso",
            nn.Sequential([nn.Dense(2), nn.Dropout(0.5)]),
            "torso must be stateless.*Dropout",
        ),
        (
            "torso",
            StatefulTorso(),
            "torso must be stateless, but it has the variable collections .'calls'",
        ),
        ("torso", StochasticTorso(), "torso must be deterministic"),
        ("torso", ExtraArgumentTorso(), "torso fails on a batch of shape .*'train'"),
        ("critic_torso", RankOneTorso(), r"critic_torso must return one \[batch, features\] array"),
    ],
)
def test_train_rejects_invalid_torso(field, torso, message):
    with assert_config_error(message):
        prl.train(prl.PPO(**{field: torso}), probes.CONSTANT_REWARD, jax.random.key(0), 2048)


VMAPPED_TRAINING_SCRIPT = """
import jax, purejaxrl as prl

agent, env = prl.PPO(num_envs=2, num_steps=2, torso=prl.MLP((64, 64, 64))), prl.make("CartPole-v1")
train = jax.jit(jax.vmap(lambda key: prl.train(agent, env, key, 4).policy.value([0.1] * 4)))
for seed in range(2):
    print(len(set(train(jax.random.split(jax.random.key(seed), 32)).tolist())))
"""


def test_vmapped_train_does_not_deadlock_in_orthogonal_initializer():
    process = subprocess.run(
        [sys.executable, "-c", VMAPPED_TRAINING_SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert process.stdout.split() == ["32", "32"], process.stderr
