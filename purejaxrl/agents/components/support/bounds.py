"""The `[2]` bounds of C51's support: an initial estimate from the warm-up, and later widening."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Protocol, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from purejaxrl._jax.tracing import are_concrete
from purejaxrl.agents.components.losses import average_metrics
from purejaxrl.envs import Env
from purejaxrl.envs.trajectory import Trajectory
from purejaxrl.errors import ConfigError
from purejaxrl.metrics import Metrics
from purejaxrl.replay import Transitions
from purejaxrl.type_aliases import PyTree, Scalar

# A bound is extended by at least this fraction of the width, so that it changes rarely.
MIN_GROWTH = 0.5
# An adaptive bound is extended when this much of one target's mass lies beyond it.
MAX_OVERFLOW = 0.01
# `run` warns when this much of the rewarded targets' mass lies beyond a fixed bound at the end.
MAX_CLIPPED = 0.05
# A target within this fraction of the atoms' spacing from a bound is rounding error, not clipping.
_TOLERANCE = 1e-3


class RewardStatistics(struct.PyTreeNode):
    """A summary of the rewards so far. Each `[2]` array is for the negative and the positive."""

    extremes: Array  # [2], the lowest and the highest, or 0
    sums: Array  # [2], over the steps that did not terminate
    count: Array  # [], of those steps

    @classmethod
    def create_empty(cls) -> Self:
        """Returns the statistics of no steps."""
        return cls(jnp.zeros(2, jnp.float32), jnp.zeros(2, jnp.float32), jnp.float32(0))

    def add_steps(self, batch: Trajectory) -> Self:
        """Returns the statistics with the rewards of `batch` included."""
        reward, (lowest, highest) = batch.reward, self.extremes
        extremes = jnp.stack([reward.min(initial=lowest), reward.max(initial=highest)])
        parts = jnp.stack([jnp.minimum(reward, 0), jnp.maximum(reward, 0)])
        sums = jnp.where(batch.terminated[None], 0.0, parts).sum(axis=(1, 2))
        return type(self)(extremes, self.sums + sums, self.count + (~batch.terminated).sum())

    def estimate_bounds(self, horizon: Array) -> Array:
        """Returns bounds that hold 0, each reward, and each sign's mean reward times `horizon`.

        The largest reward times `horizon` would leave few atoms near the returns if it is rare.
        """
        low, high = self.sums / jnp.maximum(self.count, 1) * horizon
        return jnp.stack([jnp.minimum(low, self.extremes[0]), jnp.maximum(high, self.extremes[1])])


class _SupportState(Protocol):
    warmup_steps_remaining: Array
    support_bounds: Array
    reward_statistics: RewardStatistics

    def replace(self, **changes: PyTree) -> Self: ...


@dataclasses.dataclass(frozen=True)
class SupportConfig:
    """The fields that define C51's support. A bound that is None adapts to the returns."""

    gamma: Scalar
    batch_size: int
    num_atoms: int
    v_min: Scalar | None
    v_max: Scalar | None

    def validate(self) -> None:
        """Raises `ConfigError` unless `v_min` is below `v_max`."""
        low, high = self.v_min, self.v_max
        if low is not None and high is not None and are_concrete(low, high) and low >= high:
            raise ConfigError(f"v_min={low!s} must be below v_max={high!s}")

    def init_bounds(self) -> Array:
        """Returns the bounds before any reward has been observed."""
        return self._apply_fixed_bounds(jnp.zeros(2, jnp.float32))

    def build_support(self, bounds: Array) -> Array:
        """Returns the `[num_atoms]` atoms between `bounds`."""
        return jnp.linspace(bounds[0], bounds[1], self.num_atoms, dtype=jnp.float32)

    def observe_rewards[State: _SupportState](
        self, env: Env, state: State, steps: Trajectory
    ) -> State:
        """Adds `steps` to the reward statistics, and in the warm-up estimates the bounds anew."""
        # Bootstrapping continues through a time limit, unless that is the task's true end.
        horizon = 1 / (1 - jnp.float32(self.gamma))
        is_capped = (env.truncation_is_terminal | (self.gamma >= 1)) & (env.max_steps < horizon)
        statistics = state.reward_statistics.add_steps(steps)
        estimate = statistics.estimate_bounds(jnp.where(is_capped, env.max_steps, horizon))
        # In the warm-up nothing has been learnt, so the support can change without a transfer.
        is_warmup = state.warmup_steps_remaining > 0
        bounds = jnp.where(is_warmup, self._apply_fixed_bounds(estimate), state.support_bounds)
        return state.replace(support_bounds=bounds, reward_statistics=statistics)

    def compute_metrics(
        self, bounds: Array, batch: Transitions, mass_below: Array, mass_above: Array
    ) -> dict[str, Array]:
        """Returns a minibatch's mean metrics, which `widen_bounds` and `warn_if_clipped` read."""
        support = self.build_support(bounds)
        metrics = {
            "clipped_below": mass_below,
            "clipped_above": mass_above,
            "overflow_below": mass_below > MAX_OVERFLOW,
            "overflow_above": mass_above > MAX_OVERFLOW,
            "rewarded": batch.reward != 0,
            "v_min": support[0],
            "v_max": support[-1],
        }
        return average_metrics(metrics)

    def widen_bounds(
        self, bounds: Array, batch: Transitions, metrics: Metrics
    ) -> tuple[Array, Metrics]:
        """Extends each adaptive bound that a target overflowed past all targets of `batch`.

        Returns:
            The new bounds, and `metrics` without the overflow fractions, which are not logged.
        """
        other_metrics: dict[str, PyTree] = dict(metrics)
        overflow = [other_metrics.pop(f"overflow_{side}").mean() for side in ("below", "above")]
        low, high = bounds
        discount = jnp.where(batch.terminated, 0.0, batch.discount)
        growth = MIN_GROWTH * (high - low)
        new_low = (batch.reward + discount * low).min(initial=low - growth)
        new_high = (batch.reward + discount * high).max(initial=high + growth)
        bounds = jnp.where(jnp.stack(overflow) > 0, jnp.stack([new_low, new_high]), bounds)
        return self._apply_fixed_bounds(bounds), other_metrics

    def warn_if_clipped(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Warns if a fixed bound clipped the returns of any run, given `[runs]` metrics."""
        for side, name in (("below", "v_min"), ("above", "v_max")):
            if getattr(self, name) is None:
                continue
            # Only a reward can move a target outside the support, and rewards may be rare.
            clipped = metrics[f"clipped_{side}"]
            fractions = np.nan_to_num(clipped / np.maximum(metrics["rewarded"], clipped + 1e-12))
            if fractions[index := fractions.argmax()] > MAX_CLIPPED:
                warnings.warn(
                    f"C51's support misses the returns: after a reward, {fractions[index]:.0%} of "
                    f"the mass lies {side} {name}={metrics[name][index]:.4g}; widen it",
                    stacklevel=4,
                )

    def _apply_fixed_bounds(self, adaptive_bounds: Array) -> Array:
        """Returns `v_min` and `v_max`, with the adaptive bound for each that is None, in order."""
        low, high = jnp.clip(adaptive_bounds, self.v_min, self.v_max)
        bounds = (
            low if self.v_min is None else self.v_min,
            high if self.v_max is None else self.v_max,
        )
        return jnp.array(bounds, jnp.float32)


def measure_clipped_mass(atoms: Array, mass: Array, support: Array) -> tuple[Array, Array]:
    """Returns the `[B]` sums of `[B, K]` `mass` at the atoms below `support`, and above it."""
    margin = _TOLERANCE * (support[1] - support[0])
    is_below, is_above = atoms < support[0] - margin, atoms > support[-1] + margin
    return mass.sum(axis=1, where=is_below), mass.sum(axis=1, where=is_above)
