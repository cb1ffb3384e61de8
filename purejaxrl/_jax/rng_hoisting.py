"""Loops whose random number generation is hoisted out, and batched over many steps.

On a CPU each sampling call compiles to a loop, and a small rollout spends half of its time in
those. One batched call for all steps costs almost nothing. The calls are inside environments and
distributions that this library does not control, so they are moved in the jaxpr, not in the source.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from purejaxrl._jax.atoms import Atom, filter_variables
from purejaxrl._jax.compilation import get_target_device, is_gpu_target, iterate_equations
from purejaxrl._jax.reductions import replace_slow_reductions
from purejaxrl.type_aliases import PRNGKey, PyTree

# Hoisted values are stored for every step. Larger ones cost memory and have no overhead to save.
MAX_HOISTED_SIZE = 4096
# A short step spends much of its time copying the carry. Unrolling a long one only slows compiling.
MAX_UNROLLED_EQUATIONS = 300
# On a GPU each iteration also launches kernels to store its outputs, so longer steps are unrolled.
MAX_GPU_UNROLL = 8
MAX_GPU_EQUATIONS = 3200
# The number of steps for which a loop with a traced trip count samples at once.
RNG_CHUNK_SIZE = 32


def scan_with_hoisted_rng[Carry, Output](
    step: Callable[[Carry, PRNGKey], tuple[Carry, Output]], carry: Carry, keys: PRNGKey
) -> tuple[Carry, Output]:
    """Returns `lax.scan(step, carry, keys)`, with the work that needs only the key hoisted."""
    partition = PartitionedStep(step, carry, keys[0])
    if get_target_device().platform == "cpu":
        partition.loop_equations = replace_slow_reductions(partition.loop_equations)

    def run_step(flat_carry: Carry, hoisted_values: list[jax.Array]) -> tuple[Carry, Output]:
        return _flatten_images(
            partition.compute_result(_reshape_like(flat_carry, carry), hoisted_values)
        )

    hoisted_values = jax.vmap(partition.compute_hoisted_values)(keys)
    unroll = _choose_unroll(partition.loop_equations)
    final_carry, outputs = jax.lax.scan(
        run_step, _flatten_images(carry), hoisted_values, len(keys), unroll=unroll
    )
    _, output_shapes = partition.result_shapes
    return _reshape_like(final_carry, carry), _reshape_like(outputs, output_shapes, keys.shape)


def loop_with_hoisted_rng[Carry](
    step: Callable[[Carry, jax.Array], Carry], carry: Carry, start: jax.Array, count: jax.Array
) -> Carry:
    """Returns `carry` after `step(carry, index)` for `count` consecutive indices from `start`.

    The work that needs only the index is hoisted, for `RNG_CHUNK_SIZE` steps at a time.
    """
    partition = PartitionedStep(lambda carry, index: (step(carry, index), None), carry, start)

    def run_chunk(chunk_index: jax.Array, carry: Carry) -> Carry:
        offset = chunk_index * RNG_CHUNK_SIZE
        indices = start + offset + jnp.arange(RNG_CHUNK_SIZE, dtype=start.dtype)
        hoisted_values = jax.vmap(partition.compute_hoisted_values)(indices)

        def run_step(row_index: jax.Array, carry: Carry) -> Carry:
            carry, _ = partition.compute_result(
                carry, [values[row_index] for values in hoisted_values]
            )
            return carry

        return jax.lax.fori_loop(0, jnp.minimum(RNG_CHUNK_SIZE, count - offset), run_step, carry)

    return jax.lax.fori_loop(0, (count - 1) // RNG_CHUNK_SIZE + 1, run_chunk, carry)


class PartitionedStep[Carry, Result]:
    """A loop body, split into the part that is independent of the carry and the remainder.

    A leaf of the carry that `step` returns unchanged counts as a constant, unless it is passed as a
    `jax.ShapeDtypeStruct`.

    Args:
        step: The loop body, called as `step(carry, step_input)`.
        carry: The initial carry.
        step_input: An example of the input that differs for each step, such as a key.

    Attributes:
        result_shapes: The shapes and dtypes of the result of `step`.
        loop_equations: The equations that must run inside the loop.
    """

    def __init__(
        self, step: Callable[[Carry, jax.Array], Result], carry: Carry, step_input: jax.Array
    ) -> None:
        traced, self.result_shapes = jax.make_jaxpr(step, return_shape=True)(carry, step_input)
        self._traced = traced
        *self._carry_variables, self._input_variable = traced.jaxpr.invars
        self._constants: dict[core.Var, jax.Array] = {}
        equations: list[core.JaxprEqn] = []
        self._outputs = inline_jit_calls(traced, traced.jaxpr.invars, equations, self._constants)
        for variable, output, leaf in zip(
            self._carry_variables, self._outputs, jax.tree.leaves(carry), strict=False
        ):
            if output is variable and not isinstance(leaf, jax.ShapeDtypeStruct):
                self._constants[variable] = leaf
        self._hoisted_equations, self.loop_equations, self._hoisted_variables = (
            _partition_equations(
                equations, self._outputs, self._input_variable, set(self._constants)
            )
        )

    def compute_hoisted_values(self, step_input: jax.Array) -> list[jax.Array]:
        """Returns the hoisted values, which depend on `step_input` and not on the carry."""
        inputs = {self._input_variable: step_input}
        return self._evaluate_equations(self._hoisted_equations, inputs, self._hoisted_variables)

    def compute_result(self, carry: Carry, hoisted_values: Sequence[jax.Array]) -> Result:
        """Returns the result of the step, given the carry and the step's hoisted values."""
        variables = [*self._carry_variables, *self._hoisted_variables]
        inputs = dict(zip(variables, [*jax.tree.leaves(carry), *hoisted_values], strict=True))
        outputs = self._evaluate_equations(self.loop_equations, inputs, self._outputs)
        return jax.tree.unflatten(jax.tree.structure(self.result_shapes), outputs)

    def _evaluate_equations(
        self,
        equations: list[core.JaxprEqn],
        inputs: dict[core.Var, jax.Array],
        outputs: Sequence[Atom],
    ) -> list[jax.Array]:
        inputs = self._constants | inputs
        debug_info = self._traced.jaxpr.debug_info.with_unknown_names()
        jaxpr = core.Jaxpr([], list(inputs), outputs, equations, self._traced.effects, debug_info)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*inputs.values())


def _choose_unroll(equations: list[core.JaxprEqn]) -> int:
    """Returns the unroll factor of a loop whose body has these equations."""
    if not is_gpu_target():
        return 2 if len(equations) <= MAX_UNROLLED_EQUATIONS else 1
    equation_count = len(equations) + sum(
        len(list(iterate_equations(inner_jaxpr)))
        for equation in equations
        for inner_jaxpr in core.jaxprs_in_params(equation.params)
    )
    max_unroll = MAX_GPU_EQUATIONS // max(equation_count, 1)
    # It is rounded down to a power of two, which divides the length of most rollouts.
    return min(MAX_GPU_UNROLL, 1 << max(0, max_unroll.bit_length() - 1))


def _flatten_images[Tree](tree: Tree) -> Tree:
    """Returns `tree` with every array of more than two axes collapsed to two.

    XLA may otherwise choose a transposed layout for a loop's inputs and outputs, which is slow.
    """
    return jax.tree.map(
        lambda array: jax.lax.collapse(array, 1) if jnp.ndim(array) > 2 else array, tree
    )


def _reshape_like[Tree](tree: Tree, template: PyTree, leading_shape: tuple[int, ...] = ()) -> Tree:
    """Returns `tree` with each leaf reshaped to `leading_shape` plus the shape in `template`."""
    return jax.tree.map(
        lambda array, target: jnp.reshape(array, leading_shape + jnp.shape(target)), tree, template
    )


def inline_jit_calls(
    traced: core.ClosedJaxpr,
    arguments: Sequence[Atom],
    equations: list[core.JaxprEqn],
    constants: dict[core.Var, jax.Array],
) -> list[Atom]:
    """Returns the outputs of `traced`, after appending its equations with `jit` calls inlined.

    The values that it closes over are added to `constants`.
    """
    jaxpr = traced.jaxpr
    constants.update(zip(jaxpr.constvars, traced.consts, strict=True))
    substitutions: dict[core.Var, Atom] = dict(zip(jaxpr.invars, arguments, strict=True))

    def substitute_atoms(atoms: Sequence[Atom]) -> list[Atom]:
        return [
            substitutions.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms
        ]

    for equation in jaxpr.eqns:
        inputs = substitute_atoms(equation.invars)
        if equation.primitive is core.primitives.jit_p:
            outputs = inline_jit_calls(equation.params["jaxpr"], inputs, equations, constants)
        else:
            # Two calls of one function share its equations, so each call needs new variables.
            new_variables = [core.Var(variable.aval) for variable in equation.outvars]
            equations.append(equation.replace(invars=inputs, outvars=new_variables))
            outputs = [*new_variables]
        substitutions.update(zip(equation.outvars, outputs, strict=True))
    return substitute_atoms(jaxpr.outvars)


def _partition_equations(
    equations: list[core.JaxprEqn],
    outputs: list[Atom],
    input_variable: core.Var,
    constants: set[core.Var],
) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn], list[core.Var]]:
    """Returns the equations to hoist, those to keep in the loop, and the variables between them.

    An equation that depends only on `constants` is in both lists, and its outputs join `constants`.
    """
    hoisted_equations, loop_equations, hoisted_variables = [], [], {input_variable}
    for equation in equations:
        inputs = filter_variables(equation.invars)
        size = sum(math.prod(getattr(output.aval, "shape", ())) for output in equation.outvars)
        if equation.effects or size > MAX_HOISTED_SIZE or inputs - constants - hoisted_variables:
            loop_equations.append(equation)
        elif inputs & hoisted_variables:
            hoisted_equations.append(equation)
            hoisted_variables.update(equation.outvars)
        else:
            hoisted_equations.append(equation)
            loop_equations.append(equation)
            constants.update(equation.outvars)
    loop_inputs = [atom for equation in loop_equations for atom in equation.invars]
    used_variables = dict.fromkeys(x for x in (*loop_inputs, *outputs) if isinstance(x, core.Var))
    passed_variables = [variable for variable in used_variables if variable in hoisted_variables]
    return hoisted_equations, loop_equations, passed_variables
