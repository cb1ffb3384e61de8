"""Translates small JAX functions into Triton source. Nothing here imports Triton.

Each element of each array becomes one `Expression`. In a kernel its value is a vector over the
rows of a tile, so a function written for one example runs on every row of a tile.
"""

from purejaxrl.kernels.translation.expressions import (
    Expression,
    UnsupportedError,
    create_inputs,
    create_unsupported,
    find_inputs,
    flatten_elements,
    prefix_unsupported_error,
)
from purejaxrl.kernels.translation.source import generate_source
from purejaxrl.kernels.translation.translator import Translator

__all__ = [
    "Expression",
    "Translator",
    "UnsupportedError",
    "create_inputs",
    "create_unsupported",
    "find_inputs",
    "flatten_elements",
    "generate_source",
    "prefix_unsupported_error",
]
