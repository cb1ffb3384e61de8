import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from purejaxrl import ops


def test_categorical_td_atoms_matches_worked_example():
    atoms, probabilities = jax.jit(ops.categorical_td_atoms)(
        reward=np.float32([1, -2, 3]),
        next_logits=np.log(np.float32([[1, 2, 5], [3, 3, 2], [np.nan] * 3])),
        terminated=np.array([False, False, True]),
        discount=np.float32([0.5, 1, 0.5]),
        support=np.float32([-2, 0, 4]),
    )
    assert_allclose(atoms, [[0, 1, 3], [-4, -2, 2], [3, 3, 3]])
    expected = [[1 / 8, 2 / 8, 5 / 8], [3 / 8, 3 / 8, 2 / 8], [1 / 3] * 3]
    assert_allclose(probabilities, expected, rtol=1e-6)


@jax.jit
def compute_cross_entropy_and_gradient(logits, target):
    gradient = jax.grad(lambda logits: ops.categorical_cross_entropy(logits, target).sum())(logits)
    return ops.categorical_cross_entropy(logits, target), gradient


@pytest.mark.parametrize("scale", [1, 1000], ids=["small-logits", "large-logits"])
def test_categorical_cross_entropy_and_gradient_match_scipy(scale):
    random = np.random.default_rng(0)
    logits = np.float32(random.normal(0, scale, (4, 5)))
    target = np.float32(random.dirichlet(np.ones(5), 4))
    losses, gradient = compute_cross_entropy_and_gradient(logits, target)
    assert_allclose(losses, -(target * special.log_softmax(logits, axis=1)).sum(axis=1), rtol=1e-5)
    assert_allclose(gradient, special.softmax(logits, axis=1) - target, atol=1e-6)
