"""Finds the MLPs in a flax network, and replaces their results while a function is traced."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext
from jax import Array

from purejaxrl._jax.jaxpr_evaluation import get_trace_state
from purejaxrl.kernels.translation import UnsupportedError
from purejaxrl.networks import MLP, ActorCritic, QNetwork
from purejaxrl.networks.torsos import flatten_observations, get_activation
from purejaxrl.type_aliases import Params

# A layer's weights, and a tile of its activations, must fit in shared memory.
MAX_HIDDEN_SIZE = 128
# The backward pass holds a tile of every layer's outputs in registers.
MAX_HIDDEN_LAYER_COUNT = 4
# Full precision takes three tensor-core passes, whose operands would spill from a wider layer.
MAX_FULL_PRECISION_HIDDEN_SIZE = 64
_TF32_PRECISIONS = (None, "default", "bfloat16", "high", "tensorfloat32")
# Each output takes a register in each row of a tile.
MAX_OUTPUT_COUNT = 64
_NETWORK_TYPES = (ActorCritic, QNetwork)

TORSO_FEATURES_MESSAGE = (
    "the torso's features are used, but a kernel provides only the outputs of the heads"
)


@dataclasses.dataclass(frozen=True)
class Perceptron:
    """An `MLP` torso and the dense heads on it, whose outputs are concatenated.

    Attributes:
        torso: The torso's name in the network's parameters.
        hidden_sizes: The width of each of its layers.
        activation: Its activation function.
        layer_norm: Whether it applies layer normalisation before each activation.
        heads: The name and the output count of each head.
    """

    torso: str
    hidden_sizes: tuple[int, ...]
    activation: Callable[[Array], Array]
    layer_norm: bool
    heads: tuple[tuple[str, int], ...]

    @property
    def output_count(self) -> int:
        """The total number of outputs of the heads."""
        return sum(size for _, size in self.heads)


class Application(NamedTuple):
    """One call of an MLP: its index, and the index of the parameter set that it is called with."""

    perceptron_index: int
    params_index: int


def allows_tf32() -> bool:
    """Returns whether `jax_default_matmul_precision` lets a GPU round operands to TF32."""
    return jax.config.jax_default_matmul_precision in _TF32_PRECISIONS


def find_perceptrons(network: nn.Module) -> tuple[Perceptron, ...]:
    """Returns the MLPs of `network`, the actor's first.

    Raises:
        UnsupportedError: If the network has any other layer, or is an actor without a critic.
    """
    if type(network) not in _NETWORK_TYPES:
        raise UnsupportedError(
            f"the network is a {type(network).__name__}, not an ActorCritic or a QNetwork"
        )
    for name in ("memory", "critic_memory"):
        if (layer := getattr(network, name, None)) is not None:
            raise UnsupportedError(f"{name}={type(layer).__name__} is a recurrent layer")
    if isinstance(network, QNetwork):
        heads = [("action_head", network.num_actions * network.width)]
        if network.dueling:
            heads.append(("value_head", network.width))
        return (_build_perceptron("torso", network.torso, heads),)
    if not network.has_critic:
        raise UnsupportedError("the network has has_critic=False")
    actor_heads = [("policy_head", network.action_size)]
    if network.continuous and network.state_dependent_std:
        actor_heads.append(("std_head", network.action_size))
    critic_heads = [("value_head", 1)]
    if network.critic_torso is None:
        return (_build_perceptron("torso", network.torso, actor_heads + critic_heads),)
    return (
        _build_perceptron("torso", network.torso, actor_heads),
        _build_perceptron("critic_torso", network.critic_torso, critic_heads),
    )


def call_with_head_outputs[Result](
    function: Callable[[], Result],
    perceptrons: Sequence[Perceptron],
    param_sets: Sequence[Params],
    compute_outputs: Callable[[Application, Array], Array],
    placeholder: Array,
) -> Result:
    """Calls `function`, with the dense layers of the network that it applies replaced.

    All other code, such as masks and normalisation, runs unchanged.

    Args:
        function: Applies the network.
        perceptrons: The network's MLPs.
        param_sets: The sets of parameters that the kernel reads. `function` must apply each MLP
            and its heads with one of them.
        compute_outputs: Maps an application and its `[B, inputs]` input to the `[B, output_count]`
            outputs.
        placeholder: A float32 scalar that replaces the torsos' features, which no kernel provides.
            If their value or their cotangent is used, the result or its gradient depends on it. The
            caller must then raise `UnsupportedError(TORSO_FEATURES_MESSAGE)`.

    Raises:
        UnsupportedError: If `function` applies a network with other parameters, or inside a JAX
            transformation.
    """
    torso_indices = {perceptron.torso: index for index, perceptron in enumerate(perceptrons)}
    head_outputs: dict[str, Array] = {}
    trace_state = get_trace_state()

    def intercept(
        method: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        module = context.module
        if context.method_name != "__call__" or type(module.parent) not in _NETWORK_TYPES:
            return method(*args, **kwargs)
        if get_trace_state() != trace_state:
            raise UnsupportedError(
                "the network is applied inside vmap, a loop or another JAX transformation"
            )
        module_name, network = str(module.name), cast(nn.Module, module.parent)
        if module_name in head_outputs:
            return head_outputs.pop(module_name)
        index, inputs = torso_indices[module_name], flatten_observations(args[0])
        params_index = _find_param_set(network.variables["params"], param_sets, perceptrons[index])
        outputs, start = compute_outputs(Application(index, params_index), inputs), 0
        for name, size in perceptrons[index].heads:
            head_outputs[name], start = outputs[:, start : start + size], start + size
        feature_count = (inputs.shape[1], *perceptrons[index].hidden_sizes)[-1]
        # The multiplication carries any cotangent of the features into that of `outputs`.
        return jax.lax.broadcast(placeholder, (len(inputs), feature_count)) * outputs[:, :1]

    with nn.intercept_methods(intercept):
        return function()


def _find_param_set(params: Params, param_sets: Sequence[Params], perceptron: Perceptron) -> int:
    """Returns the index of the first set that shares an MLP and its heads with `params`."""
    names = [perceptron.torso, *(name for name, _ in perceptron.heads)]
    for index, param_set in enumerate(param_sets):
        if all(_has_same_leaves(params.get(name), param_set.get(name)) for name in names):
            return index
    raise UnsupportedError(
        f"{perceptron.torso} is applied with parameters other than the agent's own for {names}"
    )


def _has_same_leaves(actual: Params, expected: Params) -> bool:
    actual_leaves, expected_leaves = jax.tree.leaves(actual), jax.tree.leaves(expected)
    is_same_length = len(actual_leaves) == len(expected_leaves)
    return is_same_length and all(map(operator.is_, actual_leaves, expected_leaves))


def _build_perceptron(name: str, torso: nn.Module, heads: list[tuple[str, int]]) -> Perceptron:
    if type(torso) is not MLP:
        raise UnsupportedError(f"{name} is a {type(torso).__name__}, not a prl.MLP")
    if torso.dtype != "float32":
        raise UnsupportedError(f"{name} has dtype={torso.dtype!r}")
    limit, qualifier = MAX_HIDDEN_SIZE, ""
    if not allows_tf32():
        limit, qualifier = MAX_FULL_PRECISION_HIDDEN_SIZE, " at full jax_default_matmul_precision"
    if max(torso.sizes, default=0) > limit:
        raise UnsupportedError(
            f"{name} has sizes={torso.sizes}, and the limit{qualifier} is {limit}"
        )
    if len(torso.sizes) > MAX_HIDDEN_LAYER_COUNT:
        raise UnsupportedError(
            f"{name} has {len(torso.sizes)} layers, and the limit is {MAX_HIDDEN_LAYER_COUNT}"
        )
    perceptron = Perceptron(
        name, tuple(torso.sizes), get_activation(torso), torso.layer_norm, tuple(heads)
    )
    if perceptron.output_count > MAX_OUTPUT_COUNT:
        raise UnsupportedError(
            f"the heads on {name} have {perceptron.output_count} outputs, and the limit is "
            f"{MAX_OUTPUT_COUNT}"
        )
    return perceptron
