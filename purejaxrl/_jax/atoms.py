"""The operands of jaxpr equations."""

from collections.abc import Iterable

from jax.extend import core

type Atom = core.Var | core.Literal


def filter_variables(atoms: Iterable[Atom]) -> set[core.Var]:
    """Returns the variables among `atoms`, without the literals, which are not hashable."""
    return {atom for atom in atoms if isinstance(atom, core.Var)}
