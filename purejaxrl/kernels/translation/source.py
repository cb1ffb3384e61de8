"""Formats expressions as the source of a Triton function."""

from collections.abc import Sequence

import numpy as np

from purejaxrl.kernels.translation.expressions import (
    Expression,
    create_expression,
    sort_topologically,
)


def generate_source(
    name: str, input_groups: Sequence[str], output_groups: Sequence[Sequence[Expression]]
) -> str:
    """Returns the source of a function from tuples of fields to a tuple of tuples of fields.

    Args:
        name: The function's name.
        input_groups: Its parameters, which are the `group` names passed to `create_inputs`.
        output_groups: The expressions of each result. Integers and booleans are returned in the
            encoding that `create_inputs` reads.

    Raises:
        UnsupportedError: If a result depends on something that has no translation.
    """
    output_groups = [[_encode_field(x) for x in group] for group in output_groups]
    lines = ["@triton.jit", f"def {name}({', '.join(input_groups)}):"]
    variables: dict[Expression, str] = {}
    for expression in sort_topologically(x for group in output_groups for x in group):
        variables[expression] = f"v{len(variables)}"
        operands = (variables[operand] for operand in expression.operands)
        lines.append(f"    {variables[expression]} = {expression.template.format(*operands)}")
    results = ("".join(f"{variables[x]}, " for x in group) for group in output_groups)
    lines.append(f"    return ({''.join(f'({fields}), ' for fields in results)})")
    return "\n".join(lines) + "\n"


def _encode_field(expression: Expression) -> Expression:
    if expression.dtype == np.float32:
        return expression
    return create_expression("{}.to(tl.int32).to(tl.float32, bitcast=True)", np.float32, expression)
