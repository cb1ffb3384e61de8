"""Throughput of A2C, A3C and the recurrent layers. The A2C row needs the `sb3` extra.

A2C is compared with stable-baselines3, A3C with itself at 16 workers, and each recurrent layer with
flax's cell under `nn.scan`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from timing import compare_throughput
from workloads import build_training_job

import purejaxrl as prl
from purejaxrl.networks import Recurrent

CART_POLE = "CartPole-v1"


def measure_a2c():
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    baseline = stable_baselines3.A2C(
        "MlpPolicy", make_vec_env(CART_POLE, 16), n_steps=10, use_rms_prop=False, device="cpu"
    )
    jobs = {
        "ours": build_training_job(prl.A2C(num_envs=16, num_steps=10), CART_POLE, 1_600_000),
        "sb3": lambda: baseline.learn(48_000).num_timesteps,
    }
    return compare_throughput(jobs) | {"target": 30}


def measure_a3c(worker_count):
    jobs = {
        f"{count} workers": build_training_job(prl.A3C(num_envs=count), CART_POLE, 512_000)
        for count in (worker_count, 16)
    }
    return compare_throughput(jobs) | {"target": 1}


class FlaxRecurrent(Recurrent):
    """A recurrent layer that applies a flax cell with `nn.scan`."""

    cell_class: type = nn.OptimizedLSTMCell

    @property
    def parts(self):
        return 1 if self.cell_class is nn.GRUCell else 2

    @nn.compact
    def __call__(self, features, carry, ended):
        def apply_cell(cell, carry, scan_input):
            step_features, should_reset = scan_input
            carry = jax.tree.map(lambda array: jnp.where(should_reset[:, None], 0.0, array), carry)
            return cell(carry, step_features)

        scan = nn.scan(apply_cell, variable_broadcast="params", split_rngs={"params": False})
        features = features.reshape(*ended.shape, -1)
        should_reset = jnp.roll(ended, 1, axis=0).at[0].set(False)
        is_gru = self.cell_class is nn.GRUCell  # its carry is one array, not a tuple
        initial_carry = carry[0] if is_gru else carry
        carry, outputs = scan(self.cell_class(self.size), initial_carry, (features, should_reset))
        return outputs.reshape(-1, self.size), (carry,) if is_gru else carry


def measure_recurrent_ppo(our_layer, cell_class, ppo_settings):
    layers = {"ours": our_layer, "flax": FlaxRecurrent(our_layer.size, cell_class)}
    jobs = {
        name: build_training_job(prl.PPO(memory=layer, **ppo_settings), CART_POLE, 65_536)
        for name, layer in layers.items()
    }
    return compare_throughput(jobs) | {"target": 1.5}


ROWS = {
    "A2C, 16x10": (measure_a2c,),
    "A3C, 256 workers": (measure_a3c, 256),
    "PPO with LSTM(64), 16x64, 4x4": (
        measure_recurrent_ppo,
        prl.LSTM(64),
        nn.OptimizedLSTMCell,
        {},
    ),
    "PPO with GRU(64), 16x64, 4x4": (measure_recurrent_ppo, prl.GRU(64), nn.GRUCell, {}),
    "PPO with LSTM(128), 64x32, 2x4": (
        measure_recurrent_ppo,
        prl.LSTM(128),
        nn.OptimizedLSTMCell,
        {"num_envs": 64, "num_steps": 32, "num_epochs": 2},
    ),
}
