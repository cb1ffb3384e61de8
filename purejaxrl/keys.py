"""Random keys whose values do not depend on the other members of a `vmap` batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import PRNGKey, Setting

# Under `vmap` these generators sample the entire batch from its first key.
_BATCH_DEPENDENT_GENERATORS = ("rbg", "unsafe_rbg")


def make_key(seed: ArrayLike) -> PRNGKey:
    """Returns the typed key of `seed`, from a generator that is independent of the batch."""
    return to_typed_key(jax.random.key(seed))


def to_typed_key(key: Setting) -> PRNGKey:
    """Returns `key`, which is one typed key or one `jax.random.PRNGKey`, as a typed key.

    An rbg key becomes the Threefry key of the same seed, which is its first two uint32 values.
    """
    is_raw = getattr(key, "dtype", None) == np.uint32
    if is_raw and key.shape == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape:
        key = jax.random.wrap_key_data(key)
    if not isinstance(key, Array) or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise ConfigError(
            "key must be one key, such as jax.random.key(0); use jax.vmap for several"
        )
    if jax.random.key_impl(key) in _BATCH_DEPENDENT_GENERATORS:
        return jax.random.wrap_key_data(jax.random.key_data(key)[:2], impl="threefry2x32")
    return key
