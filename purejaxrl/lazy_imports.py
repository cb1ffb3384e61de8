"""Deferred imports of large libraries that most jobs never call."""

import builtins
import contextlib
import importlib
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from purejaxrl.type_aliases import Untyped

__all__ = ["defer_imports", "pd", "xr"]


class _DeferredModule:
    """Stands for a module, and imports it when an attribute other than `submodules` is read."""

    def __init__(self, name: str, submodules: Collection[str] = ()) -> None:
        self._name = name
        vars(self).update({child: _DeferredModule(f"{name}.{child}") for child in submodules})

    def __getattr__(self, attribute: str) -> Untyped:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
else:
    pd, xr = _DeferredModule("pandas"), _DeferredModule("xarray")


@contextlib.contextmanager
def defer_imports(importer: str, submodules: Mapping[str, Collection[str]]) -> Iterator[None]:
    """Within the block, the package `importer` gets stand-ins for some packages that it imports.

    Imports by any other code are unaffected, and `sys.modules` never holds a stand-in.

    Args:
        importer: The name of a top-level package.
        submodules: For each package to defer, the direct submodules to defer as well.
    """
    original_import = builtins.__import__

    def import_or_defer(
        name: str,
        globals: Mapping[str, Untyped] | None = None,
        locals: Mapping[str, Untyped] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Untyped:
        package, _, child = name.partition(".")
        is_importer = str((globals or {}).get("__name__")).partition(".")[0] == importer
        if is_importer and not level and package in submodules and package not in sys.modules:
            requested = {*filter(None, [child]), *(fromlist or ())}
            if requested <= set(submodules[package]):
                return _DeferredModule(package, requested)
        return original_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_defer
    try:
        yield
    finally:
        builtins.__import__ = original_import
