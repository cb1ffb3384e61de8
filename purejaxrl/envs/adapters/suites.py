"""Looks up the environments of optional suites. A suite is imported when a name refers to it."""

import importlib
from collections.abc import Callable

from purejaxrl.envs.adapters.simulator import Simulator

# Each is both the prefix of its environments' names and a module of this package.
SUITES = ("brax", "playground", "craftax")


def get_suite_factories(name: str) -> dict[str, Callable[..., Simulator]]:
    """Returns the factories of the suite that prefixes `name`, if any, by their full names."""
    suite, separator, _ = name.strip().casefold().partition("/")
    if not separator or suite not in SUITES:
        return {}
    factories = importlib.import_module(f"{__package__}.{suite}").get_factories()
    return {f"{suite}/{task}": factory for task, factory in factories.items()}
