"""Categorical DQN (Bellemare et al., 2017). The loop is in `replaying`."""

import operator
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from purejaxrl import ops
from purejaxrl._jax.batching import max_over_vmap_axis
from purejaxrl.agents import fields
from purejaxrl.agents.components.support_bounds import RewardStatistics, widen_bounds
from purejaxrl.agents.components.support_transfer import transfer_params
from purejaxrl.agents.q_replay import QReplayAgent
from purejaxrl.agents.replaying import ReplayState
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.errors import ConfigError
from purejaxrl.networks import QNetwork
from purejaxrl.policies.base import encode_observations
from purejaxrl.policies.q_value import CategoricalQPolicy
from purejaxrl.replay import Transitions

# `run` warns when this much of the rewarded targets' mass falls outside the support at the end.
MAX_CLIPPED = 0.05
# A target within this share of an atom's spacing from an end is rounding error, not clipping.
_TOLERANCE = 1e-3
# A derived end moves when this much of one target's mass lies beyond it.
MAX_OVERFLOW = 0.01
# The most observations on which the network is refitted to a new support. Their Gram matrix must
# stay within `MAX_SMALL_PRODUCT`, or a small agent would lose its single-threaded kernels.
MAX_TRANSFER_BATCH_SIZE = 128


class C51State(ReplayState, kw_only=True):
    """DQN's state, and the support."""

    bounds: Array  # [2], the support's ends, whether given or derived
    reward_statistics: RewardStatistics  # read only in the warm-up

    @property
    def learner(self) -> dict[str, Any]:
        """The fields that learning changes."""
        return super().learner | {"bounds": self.bounds}


@fields.with_inherited_docs
class C51(QReplayAgent, kw_only=True):
    """DQN that learns each action's distribution of returns, on an evenly spaced support.

    Attributes:
        num_atoms: The points in the support.
        v_min: The lowest; by default it follows the returns.
        v_max: The highest; by default it follows them too.
    """

    num_atoms: int = fields.size(51, minimum=2)
    v_min: float | None = fields.coefficient(None, "of any sign")
    v_max: float | None = fields.coefficient(None, "of any sign")

    def validate(self, env: Env) -> Self:
        """This agent with its fields in standard form, or a `ConfigError` naming a bad one."""
        agent = super().validate(env)
        low, high = agent.v_min, agent.v_max
        if low is not None and high is not None and fields.are_concrete(low, high) and low >= high:
            raise ConfigError(f"v_min={low!s} must be below v_max={high!s}")
        return agent

    def review(self, metrics: Mapping[str, np.ndarray], final: bool) -> None:
        """Warn if a given bound cut off the returns."""
        if not final:
            return
        for side, bound in (("below", "v_min"), ("above", "v_max")):
            if getattr(self, bound) is None:
                continue
            # Rewards are what push targets outside, and they may be rare.
            clipped = metrics[f"clipped_{side}"]
            share = np.nan_to_num(clipped / np.maximum(metrics["rewarded"], clipped + 1e-12))
            if share[worst := share.argmax()] > MAX_CLIPPED:
                warnings.warn(
                    f"C51's support misses the returns: after a reward, {share[worst]:.0%} of the "
                    f"mass lies {side} {bound}={metrics[bound][worst]:.4g}; widen it",
                    stacklevel=3,
                )

    def init(self, env: Env, key: Array) -> C51State:
        """DQN's fresh state, before any reward is seen."""
        return C51State(
            **vars(super().init(env, key)),
            bounds=self._bounds(jnp.zeros(2, jnp.float32)),
            reward_statistics=RewardStatistics.create_empty(),
        )

    def policy(self, env: Env, state: Any) -> CategoricalQPolicy:
        """The policy that `state` holds, with its support."""
        support = self._build_support(state.bounds)
        return CategoricalQPolicy(**vars(super().policy(env, state)), support=support)

    def _build_support(self, bounds: Array) -> Array:
        return jnp.linspace(bounds[0], bounds[1], self.num_atoms, dtype=jnp.float32)

    def _bounds(self, derived: Array) -> Array:
        """Returns `v_min` and `v_max`, with one of `derived` for each that is None, in order."""
        low, high = self.v_min, self.v_max
        derived = jnp.clip(derived, low, high)
        ends = derived[0] if low is None else low, derived[1] if high is None else high
        return jnp.array(ends, jnp.float32)

    def _network(self, env: Env) -> QNetwork:
        return QNetwork(self.torso, env.action_space.size, self.num_atoms, self.dueling)

    def _observe(self, env: Env, state: Any, batch: Trajectory) -> Any:
        # Bootstrapping runs on through a time limit, unless that is the task's true end.
        horizon = 1 / (1 - jnp.float32(self.gamma))
        capped = (env.truncation_is_terminal | (self.gamma >= 1)) & (env.max_steps < horizon)
        statistics = state.reward_statistics.add_steps(batch)
        estimate = statistics.estimate_bounds(jnp.where(capped, env.max_steps, horizon))
        # In the warm-up nothing has been learnt, so the support can change without a transfer.
        bounds = jnp.where(state.warm_up > 0, self._bounds(estimate), state.bounds)
        state = super()._observe(env, state, batch)
        return state.replace(bounds=bounds, reward_statistics=statistics)

    def _learn(self, env: Env, state: Any, batch: Transitions, noise: Any) -> Any:
        learner, (errors, metrics, sync_count) = super()._learn(env, state, batch, noise)
        is_exceeded = jnp.stack([metrics.pop(f"overflow_{x}") for x in ("below", "above")]) > 0
        bounds = self._bounds(widen_bounds(state.bounds, batch, is_exceeded))
        has_changed = (bounds != state.bounds).any()

        def transfer_if_changed() -> dict[str, Any]:
            transferred = self._transfer_state(env, state.replace(**learner), batch, bounds)
            return optax.tree.where(has_changed, transferred.learner, learner)

        # Under `vmap` the transfer is still skipped, unless some member of the batch needs it.
        result = jax.lax.cond(max_over_vmap_axis(has_changed), transfer_if_changed, lambda: learner)
        return result, (errors, metrics, sync_count)

    def _transfer_state(self, env: Env, state: Any, batch: Transitions, bounds: Array) -> Any:
        """Returns `state` with the support `bounds`, and both networks refitted to it."""
        count = min(self.batch_size, MAX_TRANSFER_BATCH_SIZE)
        observations = jax.tree.map(lambda array: array[:count], batch.view.observation)
        inputs = encode_observations(env.observation_space, state.observation_moments, observations)
        supports = self._build_support(state.bounds), self._build_support(bounds)
        networks = [x for x in (state.params, state.target_params) if x is not None]
        # A loop, so that the transfer compiles once.
        stacked = jax.lax.map(
            lambda params: transfer_params(self._network(env), params, inputs, *supports),
            jax.tree.map(lambda *arrays: jnp.stack(arrays), *networks),
        )
        params, target_params = (jax.tree.map(operator.itemgetter(i), stacked) for i in (0, -1))
        return self._replace_params(state, params).replace(
            target_params=self._followed(target_params), bounds=bounds
        )

    def _losses(
        self, policy: Any, outputs: Array, next_outputs: Array, batch: Transitions
    ) -> tuple[Array, Array, dict[str, Array]]:
        support = policy.support
        low, high, ended = support[0], support[-1], batch.terminated[:, None]
        mass = jax.nn.softmax(jnp.where(ended, 0.0, next_outputs))
        discount = jnp.where(ended, 0.0, batch.discount[:, None])
        atoms = batch.reward[:, None] + discount * support[None]
        target = ops.categorical_projection(atoms, mass, support)

        # Not `log_softmax`, whose gradient takes the exponentials again.
        shifted = outputs - jax.lax.stop_gradient(outputs).max(axis=1, keepdims=True)
        cross_entropy = jnp.log(jnp.exp(shifted).sum(axis=1)) - jnp.sum(target * shifted, axis=1)
        kl = cross_entropy - jax.scipy.special.entr(target).sum(axis=1)
        margin = _TOLERANCE * (support[1] - low)
        below = mass.sum(axis=1, where=atoms < low - margin)
        above = mass.sum(axis=1, where=atoms > high + margin)
        metrics = {
            "clipped_below": below,
            "clipped_above": above,
            "overflow_below": jnp.float32(below > MAX_OVERFLOW),
            "overflow_above": jnp.float32(above > MAX_OVERFLOW),
            "rewarded": jnp.float32(batch.reward != 0),
            "v_min": low,
            "v_max": high,
        }
        # Until the first reward the support is one point, and there is nothing to learn.
        has_width = low < high
        return has_width * cross_entropy, jnp.where(has_width, kl, below + above), metrics
