"""Backward analysis of a jaxpr: which inputs and equations can affect its outputs."""

from collections.abc import Iterable, Sequence

from jax.extend import core
from jax.interpreters import partial_eval

from purejaxrl._jax.atoms import Atom, filter_variables

# Each of these evaluates one inner jaxpr, whose inputs and outputs are those of the equation.
_CALL_PRIMITIVES = (
    "jit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "remat2",
)


def find_live_inputs(jaxpr: core.Jaxpr) -> tuple[bool, ...]:
    """Returns one flag per input of `jaxpr`, which is False only if no output depends on it.

    Unlike `find_inputs_after_dce`, this analyses the bodies of `while` and `custom_vmap_call`.
    """
    return _propagate_liveness(jaxpr, (True,) * len(jaxpr.outvars))


def find_inputs_after_dce(jaxpr: core.Jaxpr, output_mask: Sequence[bool]) -> list[bool]:
    """Returns one flag per input: whether JAX's dead code elimination keeps it for `output_mask`.

    Unlike `find_live_inputs`, this tracks each carry of a `scan` separately.
    """
    _, input_mask = partial_eval.dce_jaxpr(jaxpr, output_mask)
    return input_mask


def find_ancestors(
    equations: Sequence[core.JaxprEqn], outputs: Iterable[Atom]
) -> list[core.JaxprEqn]:
    """Returns the `equations` that `outputs` depend on, in their original order."""
    live, ancestors = filter_variables(outputs), []
    for equation in reversed(equations):
        if not live.isdisjoint(equation.outvars):
            live |= filter_variables(equation.invars)
            ancestors.append(equation)
    return ancestors[::-1]


def _propagate_liveness(jaxpr: core.Jaxpr, output_mask: Sequence[bool]) -> tuple[bool, ...]:
    live = _select_variables(jaxpr.outvars, output_mask)
    for equation in reversed(jaxpr.eqns):
        result_mask = [variable in live for variable in equation.outvars]
        if any(result_mask) or equation.effects:
            live |= _select_variables(equation.invars, _find_live_operands(equation, result_mask))
    return tuple(variable in live for variable in jaxpr.invars)


def _find_live_operands(equation: core.JaxprEqn, result_mask: list[bool]) -> Sequence[bool]:
    name, params = equation.primitive.name, equation.params
    if name in _CALL_PRIMITIVES:
        return _propagate_liveness(next(core.jaxprs_in_params(params)), result_mask)
    if name == "cond":
        masks = [_propagate_liveness(branch.jaxpr, result_mask) for branch in params["branches"]]
        return [True, *map(any, zip(*masks, strict=True))]
    # Every output of a loop body counts as live, since the next iteration may read it.
    if name == "scan":
        return find_live_inputs(params["jaxpr"].jaxpr)
    if name == "while":
        body_mask = find_live_inputs(params["body_jaxpr"].jaxpr)
        constant_mask = body_mask[: params["body_nconsts"]]
        carry_mask = [True] * (len(body_mask) - len(constant_mask))
        return [*[True] * params["cond_nconsts"], *constant_mask, *carry_mask]
    return [True] * len(equation.invars)


def _select_variables(atoms: Sequence[Atom], mask: Sequence[bool]) -> set[core.Var]:
    return filter_variables(
        atom for atom, is_selected in zip(atoms, mask, strict=True) if is_selected
    )
