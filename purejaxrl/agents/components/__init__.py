"""The logic that agents share.

A component is a free function, or a frozen dataclass whose fields have the names of agent fields.
It holds no reference to an agent.
"""

import dataclasses
from collections.abc import Callable

from purejaxrl.type_aliases import Setting, Untyped


def build_component[Component](
    component_type: Callable[..., Component], agent: object, **overrides: Setting
) -> Component:
    """Returns a dataclass whose fields are copied from those of `agent` with the same names.

    A field that `agent` lacks keeps the dataclass's default. `overrides` replace either.
    """
    dataclass: Untyped = component_type
    names = [field.name for field in dataclasses.fields(dataclass) if field.init]
    values = {name: getattr(agent, name) for name in names if hasattr(agent, name)}
    return component_type(**values | overrides)
