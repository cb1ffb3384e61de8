import jax
import pytest


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    """Brax, Playground and Craftax rely on implicit rank promotion."""
    with jax.numpy_rank_promotion("allow"):
        yield
