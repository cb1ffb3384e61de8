from pathlib import Path

import pytest

CONTRACT_PATH = Path(__file__).with_name("test_contract.py")


def get_agent_name(item):
    return item.callspec.params.get("agent", "") if hasattr(item, "callspec") else ""


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the contract tests by agent, so that tests which share a program are adjacent.

    They then run on the same pytest-xdist worker, and before that program is evicted.
    """
    indices = [index for index, item in enumerate(items) if item.path == CONTRACT_PATH]
    ordered_items = sorted((items[index] for index in indices), key=get_agent_name)
    for index, item in zip(indices, ordered_items, strict=True):
        items[index] = item
