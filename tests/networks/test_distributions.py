import distrax
import jax
import numpy as np
import pytest
from helpers.probes import assert_close

from purejaxrl.envs import Box, Discrete
from purejaxrl.networks import make_action_distribution

KEY = jax.random.key(0)


def summarize_categorical(make_distribution, logits, other_logits):
    """Returns some statistics, their Jacobians, the mode and a sample."""

    def compute_statistics(logits):
        distribution, other = make_distribution(logits), make_distribution(other_logits)
        forward_kl, reverse_kl = (
            distribution.kl_divergence(other),
            other.kl_divergence(distribution),
        )
        log_prob = distribution.log_prob(np.array([0, 2, 3, 0, 2, 3]))[1:]
        return distribution.entropy(), forward_kl, reverse_kl, log_prob, distribution.probs

    distribution = make_distribution(logits)
    samples = distribution.mode(), distribution.sample(seed=KEY)
    return compute_statistics(logits), jax.jacobian(compute_statistics)(logits), samples


@jax.jit
def summarize_both_categoricals(*logits):
    actual = summarize_categorical(lambda x: make_action_distribution(Discrete(4), x), *logits)
    with jax.numpy_rank_promotion("allow"):
        return actual, summarize_categorical(distrax.Categorical, *logits)


@pytest.mark.parametrize(("scale", "is_masked"), [(1, False), (20, False), (1, True)])
def test_categorical_matches_distrax(scale, is_masked):
    logits = np.float32(np.random.default_rng(0).normal(0, scale, (2, 6, 4)))
    if is_masked:
        logits[:, :, 1] = logits[:, 0, 1:] = -1e9
    actual, expected = summarize_both_categoricals(*logits)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(actual))
    assert_close(actual, expected, 1e-4)


def test_gaussian_matches_distrax():
    def summarize_gaussian(old, new):
        samples = old.sample(seed=KEY)
        moments = old.mean(), old.mode(), old.stddev()
        return samples, new.log_prob(samples), old.entropy(), old.kl_divergence(new), moments

    @jax.jit
    def summarize_both(outputs):
        space = Box(-np.ones(3), np.ones(3), (3,))
        actual = summarize_gaussian(*(make_action_distribution(space, x) for x in outputs))
        with jax.numpy_rank_promotion("allow"):
            references = (
                distrax.MultivariateNormalDiag(x[:, :3], jax.numpy.exp(x[:, 3:])) for x in outputs
            )
            return actual, summarize_gaussian(*references)

    assert_close(*summarize_both(np.float32(np.random.default_rng(0).normal(size=(2, 5, 6)))), 1e-4)
