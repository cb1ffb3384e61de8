"""Inspection of functions and classes: their origin, their bytecode and their captured values."""

import dis
import inspect
import itertools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import TypeGuard

import flax.linen as nn

_LIBRARY_PATHS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GENERATED_ATTRIBUTES = {"parent", "name", "scope", "_abc_impl", "_state", "_parent_ref"}
_GENERATED_PREFIXES = "__", "_flax", "_compact"


def is_function(value: object) -> bool:
    """Returns whether `value` is a function or method, plain or wrapped as by `jax.jit`."""
    is_named_callable = callable(value) and hasattr(value, "__name__")
    return is_named_callable and not isinstance(value, type | nn.Module)


def unwrap_function(function: object) -> object:
    """Returns `function` without JAX's and flax's wrappers, which do not change its result."""

    def is_innermost(candidate: object) -> bool:
        is_wrapper = get_package_name(candidate) in ("jax", "flax")
        return not is_wrapper and _is_python_function(candidate)

    return inspect.unwrap(function, stop=is_innermost) if callable(function) else function


def get_package_name(definition: object) -> str:
    """Returns the top-level package that defines a function, class or module."""
    return _get_module_name(definition).split(".")[0]


def is_library(definition: object) -> bool:
    """Returns whether a function, class or module is installed, as opposed to user code."""
    package_name = get_package_name(definition)
    if package_name in ("purejaxrl", *sys.builtin_module_names):
        return True
    path = getattr(sys.modules.get(_get_module_name(definition)), "__file__", None) or ""
    return package_name != "__main__" and path.startswith(_LIBRARY_PATHS)


def strip_library_path(text: str) -> str:
    """Returns `text` without the installation directory, if it is the path of an installed file."""
    prefixes = (path for path in _LIBRARY_PATHS if text.startswith(path))
    return text.removeprefix(max(prefixes, key=len, default=""))


def get_type_name(definition: object) -> str:
    """Returns the qualified name of a function or class, after its package if it is installed.

    The name omits the module, so that it is unchanged by a move within a package, or from a
    script to a module.
    """
    if _is_python_function(definition):
        name = definition.__code__.co_qualname  # `functools.wraps` overwrites `__qualname__`
    else:
        name = getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "")
    return f"{get_package_name(definition)}.{name}" if is_library(definition) else name


def get_bytecode_summary(definition: object) -> object:
    """Returns the user-defined members of a class, or the instructions and defaults of a function.

    It uses bytecode because a notebook has no source file, and a comment would change the source.
    """
    if isinstance(definition, type):
        user_classes = [base for base in definition.__mro__ if not is_library(base)]
        return [dict(_iterate_user_members(base)) for base in user_classes]
    function = getattr(definition, "__func__", definition)
    if not _is_python_function(function):
        return None
    instructions = list(_iterate_instructions(function.__code__))
    operations = [
        (instruction.opname, _format_operand(instruction.argval))
        for instruction, next_instruction in itertools.zip_longest(instructions, instructions[1:])
        if not _stores_line_number(next_instruction)
    ]
    return operations, function.__defaults__, function.__kwdefaults__


def get_captured_variables(function: types.FunctionType) -> dict[str, object]:
    """Returns the closure variables of `function` and, for user code, the globals that it reads."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: cell.cell_contents for name, cell in cells if not _is_empty_cell(cell)}
    attribute_names = []
    for instruction in () if is_library(function) else _iterate_instructions(function.__code__):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            variables[name] = function.__globals__[name]
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attribute_names.append(name)
    return dict(_expand_modules(variables, attribute_names))


def _expand_modules(
    variables: dict[str, object], attribute_names: list[str]
) -> Iterator[tuple[str, object]]:
    """Yields `variables`, with each user module replaced by its members in `attribute_names`."""
    for name, value in variables.items():
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif not is_library(value):
            namespace = vars(value)
            members = {f"{name}.{x}": namespace[x] for x in attribute_names if x in namespace}
            yield from _expand_modules(members, [x for x in attribute_names if x not in namespace])


def _iterate_user_members(cls: type) -> Iterator[tuple[str, object]]:
    """Yields the members of `cls`, except those that Python, dataclasses and flax generate."""
    for name, member in vars(cls).items():
        member = getattr(member, "fget", getattr(member, "__func__", member))
        # Python's `__annotate_func__` captures the whole class, including its line number.
        if is_function(member) and name != "__annotate_func__":
            member = unwrap_function(member)
            is_generated = is_library(member) or "__create_fn__" in get_type_name(member)
        else:
            is_generated = name.startswith(_GENERATED_PREFIXES) or name in _GENERATED_ATTRIBUTES
        if not is_generated:
            yield name, member


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yields the instructions of `code` and of the code objects nested in it."""
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _iterate_instructions(instruction.argval)


def _stores_line_number(instruction: dis.Instruction | None) -> bool:
    """Returns whether `instruction` is the one with which a class body stores its line number."""
    return instruction is not None and instruction.argval == "__firstlineno__"


def _format_operand(value: object) -> str:
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return "code" if isinstance(value, types.CodeType) else repr(value)


def _get_module_name(definition: object) -> str:
    if _is_python_function(definition):
        return definition.__globals__.get("__name__", "__main__")
    if isinstance(definition, types.ModuleType):
        return definition.__name__
    return str(getattr(definition, "__module__", None))


def _is_python_function(value: object) -> TypeGuard[types.FunctionType]:
    return isinstance(value, types.FunctionType)


def _is_empty_cell(cell: types.CellType) -> bool:
    return cell == types.CellType()
