import jax
import numpy as np
import pytest

from purejaxrl.metrics import add_compensated

# An optimisation that reassociates additions would cancel the compensation.
pytestmark = pytest.mark.shipped


def test_add_compensated_keeps_six_digits_after_a_billion_terms():
    """The error of the last terms bounds that of the earlier ones, whose sums are smaller."""
    terms, term_count = np.random.default_rng(0).lognormal(0, 3, 200).astype(np.float32), 20_000
    initial_sum = np.float32(1e9) * terms

    @jax.jit
    def add_terms(accumulator):
        return jax.lax.fori_loop(
            0, term_count, lambda _, accumulator: add_compensated(accumulator, terms), accumulator
        )

    total, error = np.float64(add_terms(np.stack([initial_sum, np.zeros_like(initial_sum)])))
    np.testing.assert_allclose((total - initial_sum + error) / term_count, terms, rtol=2e-6)
    assert (initial_sum + terms == initial_sum).all()  # a plain float32 sum would not increase


def test_add_compensated_propagates_infinity_and_nan():
    terms, add_terms = np.float32([np.inf, -np.inf, np.nan]), jax.jit(add_compensated)
    accumulator = add_terms(np.ones((2, 3), np.float32), terms)
    total, _ = np.asarray(add_terms(accumulator, np.ones(3, np.float32)))
    np.testing.assert_array_equal(total, terms)
