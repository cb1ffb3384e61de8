"""Running mean and variance. `B` counts samples."""

from typing import Self

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array

_RELATIVE_ROUNDING_ERROR = 2.0**-22  # two units in the last place of a float32


def compute_mean_and_variance(samples: Array) -> tuple[Array, Array]:
    """Computes the mean and the population variance over the first axis.

        mean = sum(samples) / B
        variance = sum((samples - mean)^2) / B

    Both are exact for a feature whose samples are all equal. A rounded sum would give such a
    feature a standard deviation as small as the error in its mean, and standardising would then
    scale that error to 1.

    Args:
        samples: `[B, *shape]` samples.

    Returns:
        The `[*shape]` mean and the `[*shape]` variance.
    """
    is_constant = (samples == samples[:1]).all(axis=0)
    mean = jnp.where(is_constant, samples[0], samples.mean(axis=0))
    return mean, jnp.where(is_constant, 0.0, samples.var(axis=0))


class Moments(struct.PyTreeNode):
    """The running mean and population variance of all samples so far.

    Attributes:
        mean: `[*shape]`, which is 0 before the first sample.
        variance: `[*shape]`, which is 1 before the first sample.
        count: `[]`, the number of samples. It is a float, because long runs exceed 2^31 samples.
    """

    mean: Array
    variance: Array
    count: Array

    @classmethod
    def start(cls, shape: tuple[int, ...] = ()) -> Self:
        """Creates the moments of zero samples.

        Args:
            shape: The shape of one sample.

        Returns:
            Moments with mean 0, variance 1 and count 0.
        """
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(mean=zeros, variance=zeros + 1, count=jnp.zeros((), jnp.float32))

    def update(self, samples: Array) -> Self:
        """Adds a batch of samples, by the pairwise update of Chan, Golub and LeVeque (1979).

            f = B / (count + B)
            delta = batch_mean - mean
            new_mean = mean + f * delta
            new_variance = (1 - f) * (variance + f * delta^2) + f * batch_variance

        Args:
            samples: `[B, *shape]` samples.

        Returns:
            The moments of the previous samples together with `samples`.
        """
        chex.assert_shape(samples, (None, *self.mean.shape))
        count = self.count + float(len(samples))
        # The first batch is a special case, because on an accelerator x / x can differ from 1.
        fraction = jnp.where(self.count == 0, 1.0, float(len(samples)) / count)
        batch_mean, batch_variance = compute_mean_and_variance(samples)
        delta = batch_mean - self.mean
        variance = (1 - fraction) * (self.variance + fraction * delta**2)
        variance += fraction * batch_variance
        return self.replace(mean=self.mean + fraction * delta, variance=variance, count=count)

    def standardize(self, samples: Array, limit: float = 10.0) -> Array:
        """Computes clipped z-scores.

            y = clip((samples - mean) / sqrt(variance + 1e-8), -limit, limit)

        Args:
            samples: `[B, *shape]` samples.
            limit: The maximum absolute z-score.

        Returns:
            `[B, *shape]` z-scores. For a feature with zero variance, a deviation from the mean
            that is within rounding error gives exactly 0.
        """
        deviations = samples - self.mean[None]
        z_scores = deviations * (self.variance[None] + 1e-8) ** -0.5
        # A scaled constant, such as a pixel divided by 255, rounds differently in each kernel.
        tolerance = jnp.where(
            self.variance == 0, _RELATIVE_ROUNDING_ERROR * jnp.abs(self.mean), 0.0
        )
        is_rounding_error = jnp.abs(deviations) < tolerance[None]
        return jnp.where(is_rounding_error, 0.0, jnp.clip(z_scores, -limit, limit))
