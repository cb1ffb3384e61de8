"""Names for the types that JAX leaves untyped. This is the only module that may use `Any`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # an alias is evaluated lazily, and `purejaxrl list` does not load JAX
    import jax

type PyTree = Any  # nested containers whose leaves are arrays
type Params = Any  # a pytree of network parameters, or of their gradients
type Observation = Any  # an array or a pytree of arrays
type RecurrentState = Any  # a pytree of arrays, or None for a policy that is not recurrent
type EnvState = Any  # an environment's or a game's state, whose class that one defines
type EnvParams = Any  # a gymnax environment's dataclass of parameters
type PRNGKey = jax.Array
type Scalar = float | jax.Array  # a Python number, or a `[]` array that may be traced
type Device = Any  # `jax.Device` is a variable, so an annotation cannot name it
type JSON = Any  # what `json.loads` returns
type Setting = Any  # a value as a user passes it, before validation
type Untyped = Any  # an object of an unannotated library, or of a type known only at run time
