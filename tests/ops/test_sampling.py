import jax
import numpy as np
import pytest
from scipy import stats

from purejaxrl import ops


def sample_permutations(size, count):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: ops.permutation(key, size)))(keys))


@pytest.mark.parametrize("size", [1, 2, 7, 1024, np.int64(1000), 100_003])
def test_permutation_contains_each_index_once(size):
    permutations = sample_permutations(size, 4)
    assert permutations.dtype == np.int32
    assert (np.sort(permutations) == np.arange(size)).all()


def test_permutation_is_uniform_for_size_four():
    _, counts = np.unique(sample_permutations(4, 24_000), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


def test_permutation_has_uniform_marginals_and_adjacent_differences():
    permutations = sample_permutations(100, 10_000)
    marginal_counts = np.bincount((permutations + 100 * np.arange(100)).ravel())
    difference_counts = np.bincount((np.diff(permutations) % 100).ravel())[1:]
    assert stats.chisquare(marginal_counts).pvalue > 1e-3
    assert stats.chisquare(difference_counts).pvalue > 1e-3
