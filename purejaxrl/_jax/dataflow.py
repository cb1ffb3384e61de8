"""Dependency analysis of a traced function, such as an environment's step.

It determines what the step's interface does not state: whether `done` includes the time limit,
whether the step resets, and what the step would have returned without that reset.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import numpy as np
from jax.extend import core

from purejaxrl._jax.atoms import Atom, filter_variables
from purejaxrl._jax.eager import suspend_tracing
from purejaxrl._jax.liveness import find_ancestors, find_inputs_after_dce
from purejaxrl._jax.rng_hoisting import inline_jit_calls
from purejaxrl._jax.tracing import is_traced
from purejaxrl.type_aliases import PyTree

type Constant = jax.typing.ArrayLike

# These return the values of their input, possibly in another shape or dtype.
_COPY_PRIMITIVES = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "reshape",
    "squeeze",
    "stop_gradient",
}
# If the output of one of these is false, so is every input.
_DISJUNCTION_PRIMITIVES = _COPY_PRIMITIVES | {"concatenate", "or", "reduce_or", "stack"}


class Dataflow:
    """A traced function, with nested `jit` calls inlined and duplicate equations merged.

    The function returns a dict of pytrees. Methods refer to its outputs by their keys.

    Attributes:
        inputs: For each positional argument, the variables of its leaves.
        outputs: For each key of the returned dict, the atoms of its leaves.
        shapes: The returned dict, with the shape and dtype of each leaf.
    """

    def __init__(self, function: Callable[..., dict[str, PyTree]], *arguments: PyTree) -> None:
        self._closed_jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._jaxpr = self._closed_jaxpr.jaxpr
        self._constants: dict[core.Var, PyTree] = {}
        equations: list[core.JaxprEqn] = []
        outputs = inline_jit_calls(
            self._closed_jaxpr, self._jaxpr.invars, equations, self._constants
        )
        self._equations, outputs = _merge_duplicates(equations, outputs)
        self.inputs = _group_leaves(self._jaxpr.invars, arguments)
        names = sorted(self.shapes)
        groups = _group_leaves(outputs, [self.shapes[name] for name in names])
        self.outputs = dict(zip(names, groups, strict=True))

    def depends_on(
        self,
        name: str,
        sources: Iterable[Atom],
        excluding: Iterable[Atom] = (),
        true_flag: str | None = None,
    ) -> bool:
        """Returns whether output `name` depends on `sources` by a path that avoids `excluding`.

        A select or `cond` on output `true_flag` is assumed to take its true branch.
        """
        reachable, excluded = filter_variables(sources), filter_variables(excluding)
        true_predicates = self._find_copies(true_flag) if true_flag else set()
        for equation in self._equations:
            is_resolved = _is_selection(equation, true_predicates)
            inputs = _find_true_branch_inputs(equation) if is_resolved else equation.invars
            if reachable & filter_variables(inputs):
                reachable |= set(equation.outvars) - excluded
        return bool(reachable & filter_variables(self.outputs[name]))

    def uses_argument(self, name: str, index: int) -> bool:
        """Returns whether output `name` needs argument `index`, within loops and branches too."""
        output_mask = [key == name for key, atoms in self.outputs.items() for _ in atoms]
        input_mask = find_inputs_after_dce(self._jaxpr, output_mask)
        used_inputs = set(itertools.compress(self._jaxpr.invars, input_mask))
        return not used_inputs.isdisjoint(self.inputs[index])

    def find_disjuncts(self, flag_name: str) -> set[core.Var]:
        """Returns the variables that are false whenever output `flag_name` is."""
        return self._find_sources(flag_name, _DISJUNCTION_PRIMITIVES)

    def is_selected_by(self, name: str, flag_name: str) -> bool:
        """Returns whether output `name` depends on a select or `cond` on output `flag_name`."""
        predicates = self._find_copies(flag_name)
        selection_results = [
            variable
            for equation in self._equations
            if _is_selection(equation, predicates)
            for variable in equation.outvars
        ]
        return self.depends_on(name, selection_results)

    def is_increment(self, name: str, source_name: str) -> bool:
        """Returns whether output `name` is computed as output `source_name` plus a literal 1."""
        sources = self._find_copies(source_name)
        results = self._find_sources(name, _COPY_PRIMITIVES)
        return any(
            equation.primitive.name == "add"
            and equation.outvars[0] in results
            and sources & filter_variables(equation.invars)
            and any(map(_is_literal_one, equation.invars))
            for equation in self._equations
        )

    def evaluate_with_false_flag(self, flag_name: str, name: str, *arguments: PyTree) -> PyTree:
        """Returns output `name` for `arguments`, computed as if output `flag_name` were false."""
        zeros = _build_zeros(self.find_disjuncts(flag_name))
        values = dict(zip(self._jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        values |= self._constants | zeros

        def discard_if_overridden(variable: core.Var) -> core.Var:
            return core.Var(variable.aval) if variable in zeros else variable

        equations = [
            equation.replace(outvars=list(map(discard_if_overridden, equation.outvars)))
            for equation in self._equations
        ]
        debug_info = self._jaxpr.debug_info.with_unknown_names()
        effects = self._closed_jaxpr.effects
        jaxpr = core.Jaxpr([], list(values), self.outputs[name], equations, effects, debug_info)
        leaves = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*values.values())
        return jax.tree.unflatten(jax.tree.structure(self.shapes[name]), leaves)

    def fold_constants(
        self, names: Sequence[str], false_flag: str | None = None
    ) -> list[Constant | None]:
        """Returns the value of each scalar output in `names`, or None if it depends on an input.

        Output `false_flag` is assumed to be false.
        """
        values: dict[core.Var, Constant | None] = {
            variable: value for variable, value in self._constants.items() if not is_traced(value)
        }
        values |= _build_zeros(self.find_disjuncts(false_flag) if false_flag else ())

        def get_value(atom: Atom) -> Constant | None:
            return atom.val if isinstance(atom, core.Literal) else values.get(atom)

        outputs = [self.outputs[name][0] for name in names]
        with suspend_tracing():
            for equation in find_ancestors(self._equations, outputs):
                results = _fold_equation(equation, list(map(get_value, equation.invars)))
                for variable, result in zip(equation.outvars, results, strict=False):
                    values.setdefault(variable, result)
        return list(map(get_value, outputs))

    def _find_copies(self, name: str) -> set[core.Var]:
        """Returns the variables that hold the values of output `name`."""
        copies = self._find_sources(name, _COPY_PRIMITIVES) | filter_variables(self.outputs[name])
        for equation in self._equations:
            is_copy = equation.primitive.name in _COPY_PRIMITIVES
            if is_copy and copies & filter_variables(equation.invars):
                copies.update(equation.outvars)
        return copies

    def _find_sources(self, name: str, primitive_names: set[str]) -> set[core.Var]:
        """Returns the computed variables that reach output `name` via `primitive_names` only."""
        sources = filter_variables(self.outputs[name])
        for equation in reversed(self._equations):
            if equation.primitive.name in primitive_names and equation.outvars[0] in sources:
                sources |= filter_variables(equation.invars)
        return sources.difference(self._jaxpr.invars, self._constants)


def _is_literal_one(atom: Atom) -> bool:
    return isinstance(atom, core.Literal) and bool(np.all(atom.val == 1))


def _is_selection(equation: core.JaxprEqn, predicates: set[core.Var]) -> bool:
    is_conditional = equation.primitive.name in ("select_n", "cond")
    return is_conditional and bool(predicates & filter_variables(equation.invars[:1]))


def _find_true_branch_inputs(equation: core.JaxprEqn) -> list[Atom]:
    """Returns the inputs that a select or `cond` reads when its predicate is true."""
    if equation.primitive.name == "select_n":
        return [equation.invars[-1]]
    branch = equation.params["branches"][-1].jaxpr
    input_mask = find_inputs_after_dce(branch, [True] * len(branch.outvars))
    return list(itertools.compress(equation.invars[1:], input_mask))


def _group_leaves(leaves: Sequence[Atom], trees: Iterable[PyTree]) -> list[list[Atom]]:
    remaining = iter(leaves)
    return [[next(remaining) for _ in jax.tree.leaves(tree)] for tree in trees]


def _build_zeros(variables: Iterable[core.Var]) -> dict[core.Var, Constant]:
    return {
        variable: np.zeros(variable.aval.shape, variable.aval.dtype)  # type: ignore[attr-defined]
        for variable in variables
    }


def _merge_duplicates(
    equations: list[core.JaxprEqn], outputs: list[Atom]
) -> tuple[list[core.JaxprEqn], list[Atom]]:
    """Returns `equations` and `outputs` after common subexpression elimination."""
    aliases: dict[core.Var, Atom] = {}
    results_by_key: dict[Hashable, list[core.Var]] = {}
    unique_equations = []

    def resolve_aliases(atoms: Sequence[Atom]) -> list[Atom]:
        return [aliases.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]

    for equation in equations:
        equation = equation.replace(invars=resolve_aliases(equation.invars))
        if equation.primitive.name == "stop_gradient":
            aliases[equation.outvars[0]] = equation.invars[0]
        elif (key := _build_equation_key(equation)) in results_by_key and not equation.effects:
            aliases.update(zip(equation.outvars, results_by_key[key], strict=True))
        else:
            results_by_key[key] = equation.outvars
            unique_equations.append(equation)
    return unique_equations, resolve_aliases(outputs)


def _build_equation_key(equation: core.JaxprEqn) -> Hashable:
    inputs = (
        (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, core.Literal) else atom
        for atom in equation.invars
    )
    key = equation.primitive, tuple(inputs), tuple(equation.params.items())
    try:
        hash(key)
    except TypeError:
        return object()  # equal to no other key
    return key


def _fold_equation(
    equation: core.JaxprEqn, values: list[Constant | None]
) -> Sequence[Constant | None]:
    """Returns the outputs that the known input `values` determine. An unknown value is None."""
    name = equation.primitive.name
    known_values = [value for value in values if value is not None]
    has_zero_factor = name in ("and", "mul") and not all(map(np.any, known_values))
    has_zero_dividend = name == "div" and values[0] is not None and not np.any(values[0])
    if has_zero_factor or has_zero_dividend:
        return list(_build_zeros(equation.outvars).values())
    if name == "select_n" and values[0] is not None and len(cases := np.unique(values[0])) == 1:
        return [values[1 + int(cases[0])]]
    if name == "cond" and values[0] is not None:
        outputs = equation.params["branches"][int(np.asarray(values[0]))].jaxpr.outvars
        return [atom.val if isinstance(atom, core.Literal) else None for atom in outputs]
    has_inner_jaxpr = any(core.jaxprs_in_params(equation.params))
    if len(known_values) < len(values) or equation.effects or has_inner_jaxpr:
        return []
    results = equation.primitive.bind(*values, **equation.params)
    return results if equation.primitive.multiple_results else [results]
