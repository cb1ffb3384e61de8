"""Parameter initialisation for a network that may contain a user-defined torso."""

from collections.abc import Callable

import flax
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from purejaxrl.errors import ConfigError
from purejaxrl.type_aliases import Params, PRNGKey, PyTree


def init_params(network: nn.Module, key: PRNGKey, *inputs: PyTree) -> Params:
    """Initialises the parameters of a stateless, deterministic network.

    Args:
        network: The flax module to initialise.
        key: The random key of the initialisers.
        *inputs: Example arguments of `network`. Only their shapes and dtypes are used.

    Returns:
        The "params" collection of `network`.

    Raises:
        ConfigError: If `network` has another variable collection, contains `Dropout` or
            `BatchNorm`, or requests a random key when it is applied.
    """

    @jax.jit
    def init(key: PRNGKey, inputs: tuple[PyTree, ...]) -> Params:
        with nn.intercept_methods(_reject_dropout_and_batch_norm):
            variables = network.init(key, *inputs)
        if collections := sorted(variables.keys() - {"params"}):
            raise ConfigError(
                f"torso must be stateless, but it has the variable collections {collections}"
            )
        # `network.init` serves any `make_rng` call from `key`, so only `apply` detects one.
        jax.eval_shape(network.apply, variables, *inputs)
        return variables["params"]

    try:
        return init(key, inputs)
    except flax.errors.InvalidRngError as error:
        raise ConfigError("torso must be deterministic, but it requests a random key") from error


def _reject_dropout_and_batch_norm[Result](
    method: Callable[..., Result],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: InterceptorContext,
) -> Result:
    if isinstance(context.module, nn.Dropout | nn.BatchNorm):
        raise ConfigError(f"torso must be stateless, but it has {type(context.module).__name__}")
    return method(*args, **kwargs)
